"""Reference clips for voice cloning: their checks, their encoding, and a cache of encodings.

Encoding runs on the host in fp32, so a server can do it without stopping the decode loop. It also cannot be a graph,
because every clip has its own length. Some chips are known to fail when an encoder sees a second length.
"""

import hashlib
import math
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soxr
import torch
from cachetools import LRUCache, cached
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from npu_tts.errors import InputError
from npu_tts.ops import Target
from npu_tts.platform.outputs import whole_file
from npu_tts.tracing import stage

MIN_SECONDS, MAX_SECONDS = 0.25, 60.0
HOST = Target(torch.device("cpu"), torch.float32, "cpu")  # for device layers that run on the host
FORMAT_VERSION = "1"
_VERSION_KEY = "npu_tts_clip"
_MAX_FILE_BYTES = 64 << 20
_CLIPS_KEPT = 64
_MAX_PEAK = 2.0  # a loud MP3 decodes to somewhat more than 1
_QUIET = 10 ** (-70 / 20)  # RMS: ten steps of a 16-bit sample
_WINDOW_SECONDS, _LEAST_WINDOWS = 0.02, 5  # a voice is louder than _QUIET for at least a syllable
_LEAST_IN_MONO = 0.1  # the share of the channels' level that must remain after mixing


class Clip(NamedTuple):
    samples: np.ndarray  # (time,) or (time, channels), floats within -1..1
    rate: int


@dataclass(frozen=True, eq=False)
class EncodedClip:
    arrays: Mapping[str, np.ndarray]  # under the model's own names
    made_for: str = ""  # names the checkpoints that it fits; empty if npu-tts did not encode it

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
    """Resample with librosa's filter and length, as the reference implementations do."""
    if rate == wanted:
        return torch.tensor(samples)
    length = math.ceil(len(samples) * (wanted / rate))
    return torch.tensor(np.pad(soxr.resample(samples, rate, wanted, "HQ"), (0, 1))[:length])


def mel_filters(n_fft: int, mels: int, low: float, high: float, rate: int) -> torch.Tensor:
    """Return librosa's default filter bank, (mels, n_fft // 2 + 1)."""
    from transformers.audio_utils import mel_filter_bank

    return torch.from_numpy(mel_filter_bank(n_fft // 2 + 1, mels, low, high, rate, "slaney", "slaney")).float().T


def are_codes(codes: np.ndarray, count: int) -> bool:
    """Whether these are one or more indices into a codebook of `count` entries."""
    return bool(codes.dtype.kind in "iu" and codes.size and codes.min() >= 0 and codes.max() < count)


def checked(clip: object, name: str = "The reference audio") -> Clip:
    """Return the clip in mono, or refuse it if it cannot hold a voice.

    Files, uploads and arrays are all checked here.
    """
    if not isinstance(clip, tuple) or len(clip) != 2:
        raise InputError("ref_audio must be a path, or a pair of samples and their rate, or an encoded clip.")
    samples, rate = np.asarray(clip[0]), clip[1]
    shaped = samples.ndim == 1 or (samples.ndim == 2 and samples.shape[1] > 0)
    if samples.dtype.kind != "f" or not shaped or not isinstance(rate, Real) or not float(rate) >= 1:
        raise InputError("Reference audio must be floats shaped (time,) or (time, channels), with their sample rate.")
    seconds = len(samples) / float(rate)
    if not MIN_SECONDS <= seconds <= MAX_SECONDS:
        raise InputError(f"{name} lasts {seconds:.2f} s. Give {MIN_SECONDS} to {MAX_SECONDS:.0f} s.")
    if not math.isfinite(peak := float(np.abs(samples).max())):
        raise InputError(f"{name} holds NaN or infinity.")
    if peak > _MAX_PEAK:
        raise InputError(f"{name} peaks at {peak:,.1f}, and full scale is 1. Scale its samples to within -1..1.")
    samples = samples.astype(np.float32, copy=False)
    mono = Clip(np.ascontiguousarray(samples.mean(1) if samples.ndim == 2 else samples), int(float(rate)))
    if samples.ndim == 2 and mono.samples.std() < _LEAST_IN_MONO * (level := samples.std(0).mean()) and level > _QUIET:
        raise InputError(f"{name} has channels that cancel each other when mixed to mono. Keep one channel.")
    if _is_silent(mono, peak):
        raise InputError(f"{name} holds only silence, so there is no voice to clone.")
    return mono


def _is_silent(clip: Clip, peak: float) -> bool:
    """A constant offset, a click and noise in the last bit also count as silence."""
    width = math.ceil(clip.rate * _WINDOW_SECONDS)
    windows = clip.samples[: len(clip.samples) // width * width].reshape(-1, width)
    last_of_8_bits = peak <= 2 / 128 and len(np.unique(clip.samples)) <= 9
    return last_of_8_bits or int((windows.std(1) > _QUIET).sum()) < _LEAST_WINDOWS


def _cache_key(clip: Clip, part: str) -> tuple[bytes, int, str]:
    return hashlib.sha256(clip.samples.data).digest(), clip.rate, part


class ClipEncoder(ABC):
    """Encodes each of a clip's `parts` when it is first needed, and caches the result by the clip's content.

    Clips are encoded one at a time, which bounds the memory. A clip that is in the cache does not wait for them.
    """

    def __init__(self, made_for: str, parts: tuple[str, ...]) -> None:
        self._made_for, self._parts = made_for, parts
        self._encoding = threading.Lock()
        # The cache is read before the wait for that lock and again after it, since the clip may be encoded meanwhile.
        remember = cached(LRUCache(_CLIPS_KEPT * len(parts)), _cache_key, threading.Lock())
        self._before_wait, self._after_wait = remember(self._wait_and_encode), remember(self._encode_to_array)

    @abstractmethod
    def _encode(self, clip: Clip, part: str) -> torch.Tensor: ...

    @abstractmethod
    def _check(self, array: np.ndarray, part: str) -> None:
        """Refuse a saved encoding that would break the step on the device."""

    @stage("reference encoding")
    def part(self, clip: object, part: str) -> np.ndarray:
        if isinstance(clip, EncodedClip):
            if clip.made_for not in ("", self._made_for):
                raise InputError(f"This clip was encoded for {clip.made_for}, not {self._made_for}. Encode it again.")
            if part not in clip.arrays:
                raise InputError(f"This request needs the clip's {part}, and it has only: {', '.join(clip.arrays)}.")
            self._check(clip.arrays[part], part)
            return clip.arrays[part]
        return self._before_wait(checked(clip), part)

    def _wait_and_encode(self, clip: Clip, part: str) -> np.ndarray:
        with self._encoding:
            return self._after_wait(clip, part)

    @torch.inference_mode()
    def _encode_to_array(self, clip: Clip, part: str) -> np.ndarray:
        return self._encode(clip, part).contiguous().numpy()

    def whole(self, clip: object) -> EncodedClip:
        return EncodedClip({part: self.part(clip, part).copy() for part in self._parts}, self._made_for)
