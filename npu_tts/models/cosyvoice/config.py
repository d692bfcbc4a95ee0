"""The sizes and settings in a CosyVoice folder. A value that would select other code in the reference is refused."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from npu_tts.errors import InputError
from npu_tts.layers.harmonic_source import SourceShape
from npu_tts.layers.hift import HiftShape
from npu_tts.layers.sampler import Sampling
from npu_tts.models.cosyvoice import layout
from npu_tts.models.cosyvoice.hyperyaml import CLASS

MELS, SAMPLE_RATE, TOKEN_RATE, FRAMES_A_TOKEN, BLOCK, LOOKAHEAD = 80, 24_000, 25, 2, 25, 3
MOST_TOKENS = 2048  # of a clip and one pass of speech together
UP_LAYERS = 4  # of version 2's encoder, at the mel's rate

Size = Annotated[int, Meta(ge=1, le=1 << 16)]
Count = Annotated[int, Meta(ge=1, le=64)]
Counts = Annotated[tuple[Count, ...], Meta(min_length=1, max_length=8)]
Table = Annotated[tuple[Counts, ...], Meta(min_length=1, max_length=8)]


class _Named(Struct, tag_field=CLASS):
    """A subclass's tag is the reference implementation's class or function."""


class Ras(_Named, tag="ras_sampling"):
    top_p: float = 0.8
    top_k: int = 25
    win_size: Count = 10
    tau_r: float = 0.1


class Llm(_Named, tag="Qwen2LM"):
    speech_token_size: Size
    sampling: Ras


class Llm3(Llm, tag="CosyVoice3LM"):
    pass


class Conformer(_Named, tag="UpsampleConformerEncoder"):
    input_size: Literal[512]
    output_size: Literal[512]
    attention_heads: Literal[1, 2, 4, 8, 16]
    linear_units: Size
    num_blocks: Count
    input_layer: Literal["linear"]
    pos_enc_layer_type: Literal["rel_pos_espnet"]
    use_cnn_module: bool
    macaron_style: bool
    static_chunk_size: Literal[25]
    normalize_before: bool = True
    key_bias: bool = True
    selfattention_layer_type: Literal["rel_selfattn"] = "rel_selfattn"
    activation_type: Literal["swish"] = "swish"

    def __post_init__(self) -> None:
        if self.use_cnn_module or self.macaron_style or not (self.normalize_before and self.key_bias):
            raise ValueError(
                "only the released use_cnn_module, macaron_style, normalize_before and key_bias are supported"
            )


class Lookahead(_Named, tag="PreLookaheadLayer"):
    in_channels: Literal[80]
    channels: Size
    pre_lookahead_len: Literal[3]


class UNet(_Named, tag="CausalConditionalDecoder"):
    channels: tuple[Size]
    attention_head_dim: Size
    n_blocks: Count
    num_mid_blocks: Count
    num_heads: Count
    act_fn: Literal["gelu"]
    static_chunk_size: Literal[50] = 50


class Dit(_Named, tag="DiT"):
    dim: Annotated[int, Meta(ge=16, le=1 << 16, multiple_of=16)]
    depth: Count
    heads: Count
    dim_head: Size
    ff_mult: Count
    static_chunk_size: Literal[50] = 50


class _Solver(Struct):
    t_scheduler: str
    inference_cfg_rate: float


class _Content(Struct):
    content: _Solver


class FlowMatching(_Named, tag="CausalConditionalCFM"):
    cfm_params: _Content
    estimator: UNet | Dit


class Flow(_Named, tag="CausalMaskedDiffWithXvec"):
    vocab_size: Size
    decoder: FlowMatching
    spk_embed_dim: Size = 192
    output_size: Literal[80] = 80
    token_mel_ratio: Literal[2] = 2
    pre_lookahead_len: Literal[3] = 3
    encoder: Conformer | None = None
    lookahead: Lookahead | None = field(default=None, name="pre_lookahead_layer")


class Flow3(Flow, tag="CausalMaskedDiffWithDiT"):
    pass


class _Transform(Struct):
    n_fft: Literal[16]
    hop_len: Literal[4]


class _Pitch(Struct):
    cond_channels: Annotated[int, Meta(ge=1, le=1024)] = 512


class Vocoder(_Named, tag="HiFTGenerator"):
    base_channels: Size
    nb_harmonics: Count
    sampling_rate: Literal[24_000]
    nsf_alpha: float
    nsf_sigma: float
    nsf_voiced_threshold: float
    upsample_rates: Counts
    upsample_kernel_sizes: Counts
    istft_params: _Transform
    resblock_kernel_sizes: Counts
    resblock_dilation_sizes: Table
    source_resblock_kernel_sizes: Counts
    source_resblock_dilation_sizes: Table
    lrelu_slope: float
    audio_limit: Annotated[float, Meta(gt=0, le=1)]
    f0_predictor: _Pitch
    conv_pre_look_right: Count = 4

    def __post_init__(self) -> None:
        by_rate = self.upsample_kernel_sizes, self.source_resblock_kernel_sizes, self.source_resblock_dilation_sizes
        uneven = {*map(len, by_rate)} != {len(self.upsample_rates)}
        if uneven or len(self.resblock_kernel_sizes) != len(self.resblock_dilation_sizes):
            raise ValueError("its lists of kernel sizes and dilations differ in length")
        if math.prod(self.upsample_rates) * self.istft_params.hop_len * FRAMES_A_TOKEN * TOKEN_RATE != SAMPLE_RATE:
            raise ValueError("upsample_rates must multiply to 120")

    def shape(self) -> HiftShape:
        levels = self.nsf_alpha, self.nsf_sigma, self.nsf_voiced_threshold
        transform, samples = self.istft_params, SAMPLE_RATE // (FRAMES_A_TOKEN * TOKEN_RATE)
        causal = isinstance(self, CausalVocoder)
        return HiftShape(
            SourceShape(
                SAMPLE_RATE, samples, self.nb_harmonics + 1, *levels, transform.n_fft, transform.hop_len, causal
            ),
            self.upsample_rates,
            self.resblock_dilation_sizes,
            self.source_resblock_dilation_sizes,
            self.lrelu_slope,
            self.audio_limit,
        )


class CausalVocoder(Vocoder, tag="CausalHiFTGenerator"):
    pass


class Mel(_Named, tag="mel_spectrogram"):
    n_fft: Size
    win_size: Size
    hop_size: Literal[480]
    num_mels: Literal[80]
    sampling_rate: Literal[24_000]
    fmin: float
    fmax: float | None


class Config(Struct):
    version: int
    llm: Llm | Llm3
    flow: Flow | Flow3
    hift: Vocoder | CausalVocoder
    feat_extractor: Mel

    def __post_init__(self) -> None:
        flow, third = self.flow, self.version == 3
        parts = (self.llm, Llm3), (flow, Flow3), (flow.decoder.estimator, Dit)
        if any(isinstance(*part) != third for part in parts) or not (flow.lookahead if third else flow.encoder):
            raise ValueError(f"its parts are not those of version {self.version}")
        if self.llm.speech_token_size != flow.vocab_size:
            raise ValueError("speech_token_size differs from the flow's vocab_size")

    @property
    def codes(self) -> int:
        return self.llm.speech_token_size

    @property
    def choices(self) -> int:
        """The codes, and then the tokens that end a speech."""
        return self.codes + (200 if self.version == 3 else 3)

    @property
    def sampling(self) -> Sampling:
        return Sampling(top_k=self.llm.sampling.top_k, top_p=self.llm.sampling.top_p)


def parse(version: int, values: dict[str, Any]) -> Config:
    return msgspec.convert(values | {"version": version}, Config, strict=False)


def read_config(folder: Path) -> Config:
    version, values = layout.read_yaml(folder)
    try:
        return parse(version, values)
    except msgspec.ValidationError as error:
        raise InputError(f"{folder / layout.yaml_name(version)} has a value that npu-tts cannot use: {error}") from None
