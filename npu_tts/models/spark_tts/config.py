"""Finds BiCodec's folder, and reads its sizes."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from npu_tts.config import document
from npu_tts.errors import InputError
from npu_tts.models.checkpoint import locate, parsing
from npu_tts.models.dac import DILATIONS
from npu_tts.models.spark_tts.layout import CODEC, CODEC_VARIABLE, RELEASE, codec_source
from npu_tts.platform.model_files import require

logger = logging.getLogger(__name__)

REACH = 3  # the padding on each side of a convolution. All padded convolutions have 7 taps
STAGE_LAYERS = 2  # of the small ConvNeXt stack after each sampling block


@dataclass(frozen=True)
class Mel:
    sample_rate: int
    n_fft: int
    win_length: int
    hop_length: int
    num_mels: int
    mel_fmin: float
    mel_fmax: float | None


@dataclass(frozen=True)
class Net:
    input_channels: int
    vocos_dim: int
    vocos_intermediate_dim: int
    vocos_num_layers: int
    out_channels: int
    sample_ratios: tuple[int, ...] = (1, 1)
    condition_dim: int | None = None
    use_tanh_at_final: bool = False


@dataclass(frozen=True)
class Wave:
    input_channel: int
    channels: int
    rates: tuple[int, ...]
    kernel_sizes: tuple[int, ...]


@dataclass(frozen=True)
class Quantizer:
    input_dim: int
    codebook_size: int
    codebook_dim: int


@dataclass(frozen=True)
class Speaker:
    input_dim: int
    out_dim: int
    latent_dim: int
    token_num: int
    fsq_levels: tuple[int, ...]
    fsq_num_quantizers: int = 1


@dataclass(frozen=True)
class Config:
    """The fields have the names of the config files. The last four come from the outer config.yaml."""

    mel_params: Mel
    encoder: Net
    quantizer: Quantizer
    speaker_encoder: Speaker
    prenet: Net
    postnet: Net
    decoder: Wave
    sample_rate: int
    latent_hop_length: int
    ref_segment_duration: float
    volume_normalize: bool

    @property
    def codes(self) -> int:
        """The number of semantic codes. In a frame, a code equal to this number means silence."""
        return self.quantizer.codebook_size

    @property
    def voice_codes(self) -> int:
        return math.prod(self.speaker_encoder.fsq_levels)

    @property
    def frame_samples(self) -> int:
        return math.prod(self.decoder.rates)

    @property
    def lookahead(self) -> int:
        """The vocoder's lookahead in frames. It is computed here because the frontend has no vocoder."""
        stages = len(self.prenet.sample_ratios) * (1 + STAGE_LAYERS)
        delay = REACH * (stages + 1 + self.prenet.vocos_num_layers + 1)
        for rate, kernel in zip(self.decoder.rates, self.decoder.kernel_sizes, strict=True):
            delay = delay * rate + (kernel - rate) // 2 + REACH * sum(DILATIONS)
        return -(-(delay + REACH) // self.frame_samples)


def codec_folder(folder: Path, part: str = CODEC) -> Path:
    """Return the folder that holds `part`. A fine-tune is published without it, and uses the release's."""
    if isinstance(root := codec_source(folder, part), Path):
        return root
    logger.info("%s has no %s, so it comes from %s.", folder, part, root)
    try:
        return locate(root, only=["config.yaml", f"{part}/*"])
    except InputError as error:
        raise InputError(f"{folder} has no {part}. Set {CODEC_VARIABLE} to a folder of {RELEASE}. {error}") from None


def read_config(root: Path) -> Config:
    outer, inner = (document.plain(document.read(require(root / n))) for n in ("config.yaml", "BiCodec/config.yaml"))
    with parsing(root):
        return parse(outer, inner)


def parse(outer: Mapping[str, Any], inner: Mapping[str, Any]) -> Config:
    try:
        config = msgspec.convert({**outer, **inner["audio_tokenizer"]}, Config)
    except msgspec.ValidationError as error:
        raise ValueError(error) from None
    wave, prenet = config.decoder, config.prenet
    differences = {
        "sample_ratios": {*config.encoder.sample_ratios, *prenet.sample_ratios} - {1},
        "fsq_num_quantizers": config.speaker_encoder.fsq_num_quantizers != 1,
        "kernel_sizes": any((k - rate) % 2 for k, rate in zip(wave.kernel_sizes, wave.rates, strict=True)),
        "prenet": prenet.use_tanh_at_final or not prenet.condition_dim,
    }
    if named := [name for name, differs in differences.items() if differs]:
        raise InputError(f"This BiCodec is not supported. It differs from the released one in: {', '.join(named)}.")
    return config
