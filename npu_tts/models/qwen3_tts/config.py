"""Reads the values that inference needs from a checkpoint's config files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_tts.layers.sampler import Sampling
from npu_tts.layers.transformer import StackShape
from npu_tts.models.checkpoint import parsing, read_json, require_values

TASKS = {"custom_voice": "CustomVoice", "voice_design": "VoiceDesign", "base": "Base"}
# Mimi allows other values for these, but no release uses them.
_MIMI_ONLY = {"pad_mode": "constant", "use_causal_conv": True, "use_conv_shortcut": False, "hidden_act": "gelu"}


@dataclass(frozen=True)
class Tokens:
    """Special ids: five of the text vocabulary, then seven of the codec's."""

    im_start: int
    im_end: int
    text_bos: int
    text_eos: int
    text_pad: int
    bos: int
    eos: int
    pad: int
    think: int
    nothink: int
    think_bos: int
    think_eos: int


@dataclass(frozen=True)
class SpeakerShape:
    """The releases give only `enc_dim` and `sample_rate`. The rest are the defaults of the reference implementation."""

    enc_dim: int = 1024
    sample_rate: int = 24000
    mel_dim: int = 128
    enc_channels: tuple[int, ...] = (512, 512, 512, 512, 1536)
    enc_kernel_sizes: tuple[int, ...] = (5, 3, 3, 3, 1)
    enc_dilations: tuple[int, ...] = (1, 2, 3, 4, 1)
    enc_attention_channels: int = 128
    enc_res2net_scale: int = 8
    enc_se_channels: int = 128


@dataclass(frozen=True)
class CodecShape:
    stack: StackShape
    window: int
    codebooks: int
    codebook_size: int
    codebook_dim: int
    latent: int
    channels: int
    upsamplers: tuple[int, ...]
    strides: tuple[int, ...]
    sample_rate: int
    encoder: Mapping[str, Any]  # a transformers MimiConfig


@dataclass(frozen=True)
class Config:
    task: str
    size: str
    talker: StackShape
    predictor: StackShape
    codec: CodecShape
    speaker: SpeakerShape | None
    text_vocab: int
    text_width: int
    first_vocab: int  # the first codebook, then the special ids
    code_vocab: int  # each later codebook
    groups: int  # codes per frame
    tokens: Tokens
    voices: Mapping[str, int]
    dialects: Mapping[str, str]  # by voice
    languages: Mapping[str, int]
    first_sampling: Sampling
    rest_sampling: Sampling

    @property
    def code_offsets(self) -> list[int]:
        """Where each codebook starts in the talker's one stacked embedding table."""
        return [0, *range(self.first_vocab, self.blank_row, self.code_vocab)]

    @property
    def blank_row(self) -> int:
        """The row after the codebooks is all zeros. The last row follows it, and holds a cloned speaker."""
        return self.first_vocab + (self.groups - 1) * self.code_vocab


def rope_theta(raw: Mapping[str, Any]) -> float:
    """transformers 5 saves it within `rope_parameters`."""
    return float((raw.get("rope_parameters") or {}).get("rope_theta") or raw["rope_theta"])


def _stack(raw: Mapping[str, Any], **traits: Any) -> StackShape:
    sizes = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    layers, width, ffn, heads, kv_heads = (int(raw[key]) for key in sizes)
    require_values(raw, {"hidden_act": "silu"})
    if raw.get("attention_bias"):
        raise ValueError("attention_bias is set, and no release has it")
    numbers = float(raw["rms_norm_eps"]), rope_theta(raw)
    return StackShape(layers, width, ffn, heads, kv_heads, int(raw["head_dim"]), *numbers, **traits)


def _sampling(raw: Mapping[str, Any], prefix: str, switch: str, penalty: float) -> Sampling:
    temperature = raw.get(f"{prefix}temperature", 0.9) if raw.get(switch, True) else 0.0
    return Sampling(temperature, raw.get(f"{prefix}top_k", 50), raw.get(f"{prefix}top_p", 1.0), penalty)


def parse(main: Mapping[str, Any], codec: Mapping[str, Any], generation: Mapping[str, Any]) -> Config:
    talker, decoder = main["talker_config"], codec["decoder_config"]
    if main.get("quantization_config"):
        raise ValueError("quantization_config is set. Give the checkpoint that this one was made from")
    if main["tts_model_type"] not in TASKS:
        raise ValueError(f"tts_model_type is {main['tts_model_type']!r}, not one of {', '.join(TASKS)}")
    require_values(codec["encoder_config"], _MIMI_ONLY)
    speaker = {k: v for k, v in (main.get("speaker_encoder_config") or {}).items() if hasattr(SpeakerShape, k)}
    codec_ids = ("bos", "eos_token", "pad", "think", "nothink", "think_bos", "think_eos")
    return Config(
        task=main["tts_model_type"],
        size=main["tts_model_size"],
        # The talker's three RoPE axes always hold the same position, so its mrope sections change nothing.
        talker=_stack(talker, qk_norm=True),
        predictor=_stack(talker["code_predictor_config"], qk_norm=True),
        codec=CodecShape(
            stack=_stack(decoder, layer_scale=True),
            window=decoder["sliding_window"],
            codebooks=decoder["num_quantizers"],
            codebook_size=decoder["codebook_size"],
            codebook_dim=decoder["codebook_dim"],
            latent=decoder["latent_dim"],
            channels=decoder["decoder_dim"],
            upsamplers=tuple(decoder["upsampling_ratios"]),
            strides=tuple(decoder["upsample_rates"]),
            sample_rate=codec["output_sample_rate"],
            encoder=codec["encoder_config"],
        ),
        speaker=SpeakerShape(**speaker) if main["tts_model_type"] == "base" else None,
        text_vocab=talker["text_vocab_size"],
        text_width=talker["text_hidden_size"],
        first_vocab=talker["vocab_size"],
        code_vocab=talker["code_predictor_config"]["vocab_size"],
        groups=talker["num_code_groups"],
        tokens=Tokens(
            *(main[f"{name}_token_id"] for name in ("im_start", "im_end", "tts_bos", "tts_eos", "tts_pad")),
            *(talker[f"codec_{name}_id"] for name in codec_ids),
        ),
        voices={name.lower(): row for name, row in (talker.get("spk_id") or {}).items()},
        dialects={name.lower(): dialect for name, dialect in (talker.get("spk_is_dialect") or {}).items() if dialect},
        languages={name.lower(): row for name, row in talker["codec_language_id"].items()},
        first_sampling=_sampling(generation, "", "do_sample", generation.get("repetition_penalty", 1.05)),
        rest_sampling=_sampling(generation, "subtalker_", "subtalker_dosample", 1.0),
    )


def read_config(folder: Path) -> Config:
    files = [read_json(folder / f) for f in ("config.json", "speech_tokenizer/config.json", "generation_config.json")]
    with parsing(folder):
        return parse(*files)
