"""Reads the values that inference needs from config.json. The defaults are those of the reference implementation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_tts.layers.transformer import StackShape
from npu_tts.models.checkpoint import parsing, read_json, require_values

AUDIO_START, REFERENCE_START, REFERENCE_END = 101, 103, 104

_DEFAULTS = {
    1: {"patch_size": 2, "residual_lm_num_layers": 6, "scalar_quantization_latent_dim": 256},
    2: {"patch_size": 4, "residual_lm_num_layers": 8, "scalar_quantization_latent_dim": 512},
}
_VAE_DEFAULTS: dict[int, dict[str, Any]] = {
    1: {"decoder_dim": 1536, "decoder_rates": [8, 8, 5, 2]},
    2: {"decoder_dim": 2048, "decoder_rates": [8, 6, 5, 2, 2, 2], "out_sample_rate": 48000},
}
# The reference implementation allows other values for these, but no release uses them.
_ONLY = {"depthwise": True, "use_noise_block": False, "cond_type": "scale_bias", "cond_out_layer": False}


@dataclass(frozen=True)
class VaeShape:
    latent: int
    encoder_channels: int
    encoder_strides: tuple[int, ...]
    decoder_channels: int
    decoder_strides: tuple[int, ...]
    in_rate: int
    out_rate: int
    rate_boundaries: tuple[int, ...]  # version 2 conditions its decoder on the bucket of the output rate


@dataclass(frozen=True)
class Config:
    version: int  # 1 for 0.5B and 1.5
    base: StackShape
    residual: StackShape
    encoder: StackShape
    dit: StackShape
    vae: VaeShape
    residual_rope: bool
    vocab: int
    embedding_gain: float
    patch: int  # latents in a frame
    fsq_width: int
    fsq_steps: int


def _stack(lm: Mapping[str, Any], layers: int, width: int, ffn: int, heads: int, head_dim: int | None) -> StackShape:
    """The four transformers share the language model's RoPE, KV heads and muP."""
    rope, longest = lm["rope_scaling"], lm["max_position_embeddings"]
    trained = rope["original_max_position_embeddings"]
    shape = StackShape(
        *(layers, width, ffn, heads, lm["num_key_value_heads"], head_dim or width // heads),
        eps=float(lm["rms_norm_eps"]),
        theta=float(lm["rope_theta"]),
        branch_gain=lm["scale_depth"] / math.sqrt(layers) if lm.get("use_mup", True) else 1.0,
        rope_factors=tuple(map(float, rope["long_factor" if longest > trained else "short_factor"])),
        rope_gain=math.sqrt(1 + math.log(longest / trained) / math.log(trained)),
    )
    if 2 * len(shape.rope_factors) != shape.head_dim:
        raise ValueError(f"{len(shape.rope_factors)} RoPE factors do not fit heads of {shape.head_dim}")
    return shape


def _vae(given: Mapping[str, Any], version: int) -> VaeShape:
    raw = _VAE_DEFAULTS[version] | dict(given)
    require_values(raw, _ONLY)
    in_rate = raw.get("sample_rate", 16000)
    return VaeShape(
        latent=raw.get("latent_dim", 64),
        encoder_channels=raw.get("encoder_dim", 128),
        encoder_strides=tuple(raw.get("encoder_rates", (2, 5, 8, 8))),
        decoder_channels=raw["decoder_dim"],
        decoder_strides=tuple(raw["decoder_rates"]),
        in_rate=in_rate,
        out_rate=raw["out_sample_rate"] if version == 2 else in_rate,
        rate_boundaries=tuple(raw.get("sr_bin_boundaries", (20000, 30000, 40000)) or ()) if version == 2 else (),
    )


def parse(given: Mapping[str, Any]) -> Config:
    version = 2 if given.get("architecture", "").lower() == "voxcpm2" else 1
    raw: dict[str, Any] = _DEFAULTS[version] | dict(given)
    lm = raw["lm_config"]
    if raw.get("dit_mean_mode") or raw["dit_config"].get("dit_mean_mode") or lm.get("no_rope"):
        raise ValueError("dit_mean_mode and lm_config.no_rope are not supported")
    widths = lm["hidden_size"], lm["intermediate_size"], lm["num_attention_heads"], lm.get("kv_channels")

    def local(part: Mapping[str, Any]) -> StackShape:
        sizes = part.get("hidden_dim", 1024), part.get("ffn_dim", 4096), part.get("num_heads", 16)
        return _stack(lm, part.get("num_layers", 4), *sizes, part.get("kv_channels"))

    return Config(
        version=version,
        base=_stack(lm, lm["num_hidden_layers"], *widths),
        residual=_stack(lm, raw["residual_lm_num_layers"], *widths),
        encoder=local(raw["encoder_config"]),
        dit=local(raw["dit_config"]),
        vae=_vae(raw.get("audio_vae_config") or {}, version),
        residual_rope=not (version == 2 and raw.get("residual_lm_no_rope")),
        vocab=lm["vocab_size"],
        embedding_gain=lm["scale_emb"] if lm.get("use_mup", True) else 1.0,
        patch=raw["patch_size"],
        fsq_width=raw["scalar_quantization_latent_dim"],
        fsq_steps=raw.get("scalar_quantization_scale", 9),
    )


def read_config(folder: Path) -> Config:
    raw = read_json(folder / "config.json")
    with parsing(folder):
        return parse(raw)
