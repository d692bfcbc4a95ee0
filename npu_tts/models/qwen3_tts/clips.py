"""Encodes a clip's two parts: the speaker's vector, and the codes, which are used with a transcript."""

from pathlib import Path

import numpy as np
from torch import Tensor

from npu_tts.errors import InputError
from npu_tts.models.clips import Clip, ClipEncoder, are_codes, resample
from npu_tts.models.qwen3_tts import tensors
from npu_tts.models.qwen3_tts.config import Config
from npu_tts.models.qwen3_tts.mimi import MimiEncoder
from npu_tts.models.qwen3_tts.speaker import SpeakerEncoder


def check_codes(codes: np.ndarray, config: Config) -> None:
    if codes.shape[1:] != (config.groups,) or not are_codes(codes, config.code_vocab):
        raise InputError(f"Each frame must be {config.groups} codes from 0 to {config.code_vocab - 1}.")


class Qwen3ClipEncoder(ClipEncoder):
    def __init__(self, folder: Path, config: Config) -> None:
        assert config.speaker
        super().__init__(f"Qwen3-TTS {config.size}", ("speaker", "codes"))
        self._config, self._speaker_rate = config, config.speaker.sample_rate
        self._speaker = SpeakerEncoder(config.speaker, tensors.open_model(folder, config))
        self._mimi = MimiEncoder(config, tensors.open_codec(folder, config))

    def _encode(self, clip: Clip, part: str) -> Tensor:
        if part == "speaker":
            return self._speaker(resample(*clip, self._speaker_rate))
        return self._mimi(resample(*clip, self._config.codec.encoder["sampling_rate"]))

    def _check(self, array: np.ndarray, part: str) -> None:
        width = self._config.talker.width
        if part == "codes":
            check_codes(array, self._config)
        elif array.shape != (width,) or not np.isfinite(array).all():
            raise InputError(f"A speaker vector for this checkpoint is {width} finite numbers.")
