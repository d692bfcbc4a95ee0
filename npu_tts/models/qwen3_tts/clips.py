"""Encodes reference clips, once each.

This runs on the host in fp32. Every clip has its own length, which suits neither a graph nor 310P, where a second
length is known to fault, and a server can do it without holding up the decode loop.
"""

import hashlib
import math
from pathlib import Path
from typing import Any

import numpy as np
import soxr
import torch

from npu_tts.errors import InputError
from npu_tts.models.interface import Clip, EncodedClip
from npu_tts.models.qwen3_tts import tensors
from npu_tts.models.qwen3_tts.config import Config
from npu_tts.models.qwen3_tts.speaker import SpeakerEncoder
from npu_tts.models.recent import Recent

MIN_SECONDS, MAX_SECONDS = 0.25, 60.0
_CLIPS_KEPT = 64


def _mimi_encoder(folder: Path, config: Config) -> Any:
    from transformers import MimiConfig, MimiModel  # seconds to import, and only cloning needs it

    # The makers pin transformers 4.57, which ignores Mimi's sliding window. 5.x applies it from ten seconds on.
    settings = {**config.codec.encoder, "sliding_window": config.codec.encoder["max_position_embeddings"]}
    mimi = MimiModel(MimiConfig(**settings)).eval()
    mimi.upsample = mimi.decoder_transformer = mimi.decoder = None
    read = tensors.open_codec(folder, config)
    mimi.load_state_dict({name: read(f"encoder.{name}") for name in mimi.state_dict()})
    return mimi


def _mono(clip: Clip) -> np.ndarray:
    samples = np.asarray(clip.samples)
    if samples.dtype.kind != "f" or samples.ndim not in (1, 2) or not clip.rate > 0:
        raise InputError("Reference audio must be floats shaped (time,) or (time, channels), with their sample rate.")
    seconds = len(samples) / clip.rate
    if not MIN_SECONDS <= seconds <= MAX_SECONDS:
        raise InputError(f"The reference audio lasts {seconds:.2f} s. Give {MIN_SECONDS} to {MAX_SECONDS:.0f} s.")
    if not np.isfinite(samples).all():
        raise InputError("The reference audio holds NaN or infinity.")
    return np.ascontiguousarray(samples.mean(1) if samples.ndim == 2 else samples, np.float32)


def _resample(samples: np.ndarray, rate: int, wanted: int) -> torch.Tensor:
    if rate == wanted:
        return torch.tensor(samples)
    length = math.ceil(len(samples) * (wanted / rate))  # librosa's length, as the makers use it
    return torch.tensor(np.pad(soxr.resample(samples, rate, wanted, "HQ"), (0, 1))[:length])


class ClipEncoder:
    def __init__(self, folder: Path, config: Config) -> None:
        assert config.speaker
        self._config, self._speaker_rate = config, config.speaker.sample_rate
        self._speaker = SpeakerEncoder(config.speaker, tensors.open_model(folder, config))
        self._mimi = _mimi_encoder(folder, config)
        self._recent: Recent[EncodedClip] = Recent(_CLIPS_KEPT)

    def encode(self, clip: Clip, with_codes: bool) -> EncodedClip:
        samples = _mono(clip)
        key = hashlib.sha256(samples.data).digest(), clip.rate, with_codes
        return self._recent.get(key, lambda: self._encode(samples, clip.rate, with_codes))

    @torch.inference_mode()
    def _encode(self, samples: np.ndarray, rate: int, with_codes: bool) -> EncodedClip:
        speaker = self._speaker(_resample(samples, rate, self._speaker_rate)).tolist()
        if not with_codes:
            return EncodedClip(speaker)
        wave = _resample(samples, rate, self._config.codec.encoder["sampling_rate"])
        codes = self._mimi.encode(wave[None, None], num_quantizers=self._config.groups, return_dict=True).audio_codes
        return EncodedClip(speaker, codes[0].T.tolist())

    def check(self, clip: EncodedClip, with_codes: bool) -> EncodedClip:
        """Refuse an encoding from elsewhere that would index out of range on the device."""
        config = self._config
        speaker = np.asarray(clip.speaker, np.float64)
        if speaker.shape != (config.talker.width,) or not np.isfinite(speaker).all():
            raise InputError(f"A speaker vector for this checkpoint is {config.talker.width} finite numbers.")
        if with_codes and not clip.codes:
            raise InputError("A transcript needs the clip's codes, and this voice has only a speaker vector.")
        if any(len(f) != config.groups or min(f) < 0 or max(f) >= config.code_vocab for f in clip.codes or ()):
            raise InputError(f"Each frame of a clip must be {config.groups} codes from 0 to {config.code_vocab - 1}.")
        return clip
