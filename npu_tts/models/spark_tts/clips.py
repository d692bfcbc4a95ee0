"""Encodes a clip's two parts: the voice codes, and the speech codes, which are used with a transcript."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import soxr
import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.errors import InputError
from npu_tts.layers.lookahead import whole_padding
from npu_tts.layers.streaming import Block, chain
from npu_tts.models.checkpoint import pair, read_json, refuse_pickled
from npu_tts.models.clips import HOST, Clip, ClipEncoder, are_codes
from npu_tts.models.dac import fold_weight_norm
from npu_tts.models.spark_tts import tensors, vocos
from npu_tts.models.spark_tts.config import Config, codec_folder
from npu_tts.models.spark_tts.layout import WAV2VEC
from npu_tts.models.spark_tts.speaker import voice_codes

_FEATURE_LAYERS = (11, 14, 16)  # the encoder takes the mean of these hidden states of wav2vec 2.0


def check_codes(codes: np.ndarray, count: int, what: str) -> None:
    if not are_codes(codes, count):
        raise InputError(f"{what} must be whole numbers from 0 to {count - 1}.")


def _normalise_volume(wave: np.ndarray) -> np.ndarray:
    """As in the reference implementation, the samples from the 90th to the 99th percentile get a mean size of 0.2."""
    sizes = np.sort(np.abs(wave))
    if sizes[-1] < 0.1:
        wave = wave * (0.1 / max(sizes[-1], 1e-3))
    sizes = sizes[sizes > 0.01]
    if len(sizes) <= 10:
        return wave
    wave = wave * np.clip(0.2 / sizes[int(0.9 * len(sizes)) : int(0.99 * len(sizes))].mean(), 0.1, 10)
    return wave / max(1, np.abs(wave).max())


class SparkClipEncoder(ClipEncoder):
    def __init__(self, folder: Path, codec_root: Path, config: Config) -> None:
        super().__init__("Spark-TTS", ("voice", "speech"))
        self._folder, self._config, self._read = folder, config, tensors.open_codec(codec_root, config)

    def _encode(self, clip: Clip, part: str) -> Tensor:
        config, wave = self._config, clip.samples.astype(np.float64)
        if clip.rate != config.sample_rate:
            wave = soxr.resample(wave, clip.rate, config.sample_rate, "VHQ")
        samples = torch.from_numpy(_normalise_volume(wave) if config.volume_normalize else wave).float()
        return voice_codes(config, self._read, samples) if part == "voice" else self._speech_codes(samples)

    def _check(self, array: np.ndarray, part: str) -> None:
        config = self._config
        if array.ndim != 1 or (part == "voice" and len(array) != config.speaker_encoder.token_num):
            raise InputError(
                f"A clip is one list of {config.speaker_encoder.token_num} voice codes, and one of speech."
            )
        check_codes(array, config.voice_codes if part == "voice" else config.codes, f"The codes of a clip's {part}")

    def _speech_codes(self, wave: Tensor) -> Tensor:
        (model, normalised), read = self._wav2vec, self._read
        if normalised:
            wave = F.layer_norm(wave, wave.shape, eps=1e-7)
        states = model(wave[None], output_hidden_states=True).hidden_states
        x = torch.stack([states[layer] for layer in _FEATURE_LAYERS]).mean(0).transpose(1, 2)
        x = F.linear(self._encoder(x, None)[0].T, *pair(read, "encoder.project"))
        weight, bias = fold_weight_norm(read, "quantizer.in_project")
        return (F.linear(x, weight[..., 0], bias) @ F.normalize(read("quantizer.codebook.weight")).T).argmax(1)

    @cached_property
    def _encoder(self) -> Block:
        net = self._config.encoder
        first = vocos.Vocos(HOST, self._read, "encoder.encoder", net.vocos_num_layers, whole_padding)
        return chain(first, *vocos.stages(HOST, self._read, "encoder", net, whole_padding))

    @cached_property
    def _wav2vec(self) -> tuple[Any, bool]:
        from transformers import Wav2Vec2Model  # this import takes seconds, and only a clip with a transcript needs it

        folder = codec_folder(self._folder, WAV2VEC) / WAV2VEC
        normalised = read_json(folder / "preprocessor_config.json").get("do_normalize", True)
        refuse_pickled(folder)
        try:
            model, found = Wav2Vec2Model.from_pretrained(folder, output_loading_info=True)
        except Exception as error:  # each file format raises its own error classes
            raise InputError(f"{folder} cannot be loaded ({error}). Download it again.") from None
        if missing := set(found["missing_keys"]) - {"masked_spec_embed", "wav2vec2.masked_spec_embed"}:
            raise InputError(f"{folder} lacks the tensor {min(missing)}. Download it again.")
        # One more stays, because the last layer's output is normalised.
        del model.encoder.layers[max(_FEATURE_LAYERS) + 1 :]
        return model.float().eval(), normalised
