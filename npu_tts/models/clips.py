"""Reference clips, before and after a model's encoders have heard them.

Encoding runs on the host in fp32. Every clip has its own length, which suits neither a graph nor 310P, where a second
length is known to fault, and a server can do it without holding up the decode loop.
"""

import hashlib
import math
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soxr
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from npu_tts.errors import InputError
from npu_tts.models.recent import Recent
from npu_tts.models.whole_file import whole_file
from npu_tts.profiler import stage

MIN_SECONDS, MAX_SECONDS = 0.25, 60.0
FORMAT_VERSION = "1"
_VERSION_KEY = "npu_tts_clip"
_MAX_FILE_BYTES = 64 << 20
_CLIPS_KEPT = 64


class Clip(NamedTuple):
    samples: np.ndarray  # (time,) or (time, channels), floats within -1..1
    rate: int


@dataclass(frozen=True, eq=False)
class EncodedClip:
    arrays: Mapping[str, np.ndarray]  # under the model's own names
    made_for: str = ""  # the checkpoints that it fits; empty if it came from elsewhere

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file. It serves as `ref_audio` if its name ends in .safetensors."""
        arrays = {name: np.ascontiguousarray(array) for name, array in self.arrays.items()}
        with whole_file(path) as file:
            file.write(save(arrays, {_VERSION_KEY: FORMAT_VERSION, "made_for": self.made_for}))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "EncodedClip":
        if not Path(path).is_file() or Path(path).stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path} is missing, or larger than the {_MAX_FILE_BYTES >> 20} MiB of an encoded clip.")
        try:
            with safe_open(path, "np") as file:
                about = file.metadata() or {}
                if about.get(_VERSION_KEY) != FORMAT_VERSION:
                    raise InputError(f"{path} is not a clip that npu-tts encoded, or is from a newer release.")
                return cls({name: file.get_tensor(name) for name in file.keys()}, about.get("made_for", ""))  # noqa: SIM118
        except SafetensorError as error:
            raise InputError(f"{path} is cut short or damaged ({error}). Encode the clip again.") from None


def resample(samples: np.ndarray, rate: int, wanted: int) -> torch.Tensor:
    """With librosa's filter and length, which the makers use."""
    if rate == wanted:
        return torch.tensor(samples)
    length = math.ceil(len(samples) * (wanted / rate))
    return torch.tensor(np.pad(soxr.resample(samples, rate, wanted, "HQ"), (0, 1))[:length])


def _mono(clip: object) -> Clip:
    if not isinstance(clip, tuple) or len(clip) != 2:
        raise InputError("ref_audio must be a path, or a pair of samples and their rate, or an encoded clip.")
    samples, rate = np.asarray(clip[0]), clip[1]
    if samples.dtype.kind != "f" or samples.ndim not in (1, 2) or not rate > 0:
        raise InputError("Reference audio must be floats shaped (time,) or (time, channels), with their sample rate.")
    seconds = len(samples) / rate
    if not MIN_SECONDS <= seconds <= MAX_SECONDS:
        raise InputError(f"The reference audio lasts {seconds:.2f} s. Give {MIN_SECONDS} to {MAX_SECONDS:.0f} s.")
    if not np.isfinite(samples).all():
        raise InputError("The reference audio holds NaN or infinity.")
    return Clip(np.ascontiguousarray(samples.mean(1) if samples.ndim == 2 else samples, np.float32), int(rate))


class ClipEncoder(ABC):
    """Works out each of a clip's `parts` when it is first wanted, and knows a clip again by its content."""

    def __init__(self, made_for: str, parts: tuple[str, ...]) -> None:
        self._made_for, self._parts = made_for, parts
        self._recent: Recent[np.ndarray] = Recent(_CLIPS_KEPT * len(parts))
        self._encoding = threading.Lock()  # one clip at a time bounds the memory. One that is known does not wait

    @abstractmethod
    def _encode(self, clip: Clip, part: str) -> torch.Tensor: ...

    @abstractmethod
    def _check(self, array: np.ndarray, part: str) -> None:
        """Refuse an encoding from elsewhere that would break the device's step."""

    @stage("reference encoding")
    def part(self, clip: object, part: str) -> np.ndarray:
        if isinstance(clip, EncodedClip):
            if clip.made_for not in ("", self._made_for):
                raise InputError(f"This clip was encoded for {clip.made_for}, not {self._made_for}. Encode it again.")
            if part not in clip.arrays:
                raise InputError(f"This request needs the clip's {part}, and it has only: {', '.join(clip.arrays)}.")
            self._check(clip.arrays[part], part)
            return clip.arrays[part]
        mono = _mono(clip)
        key = hashlib.sha256(mono.samples.data).digest(), mono.rate, part
        return self._recent.get(key, lambda: self._encode_in_turn(mono, part))

    def _encode_in_turn(self, clip: Clip, part: str) -> np.ndarray:
        with self._encoding, torch.inference_mode():
            return self._encode(clip, part).contiguous().numpy()

    def whole(self, clip: object) -> EncodedClip:
        return EncodedClip({part: self.part(clip, part).copy() for part in self._parts}, self._made_for)
