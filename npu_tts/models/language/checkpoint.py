"""A transformers folder: its config, as 4.x or 5.x writes it, and its weights, in one file or several."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_tts.errors import InputError
from npu_tts.layers.sampler import Sampling
from npu_tts.layers.transformer import Shapes, StackShape
from npu_tts.models.checkpoint import Weights, parsing, read_json
from npu_tts.models.language import rope
from npu_tts.models.lora import Adapter
from npu_tts.platform.model_files import WEIGHT_FILES, first_of

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_TITLES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3"}
_QKV = ("self_attn.q", "self_attn.k", "self_attn.v")
_NEVER_NULL = ("rope_theta", "rms_norm_eps")  # for any other key, null is the same as left out


@dataclass(frozen=True)
class LanguageConfig:
    title: str
    shape: StackShape
    vocabulary: int
    tied: bool  # the embeddings are the head too
    window: int | None  # positions from which some layer's attention slides
    stop_tokens: tuple[int, ...]
    sampling: Sampling  # as `generate` would take it from generation_config.json

    def tensors(self) -> Shapes:
        table = self.vocabulary, self.shape.width
        return self.shape.tensors("model.") | dict.fromkeys([EMBEDDINGS] if self.tied else [EMBEDDINGS, HEAD], table)


def read_config(folder: Path) -> LanguageConfig:
    config, defaults = read_json(folder / "config.json"), folder / "generation_config.json"
    with parsing(folder):
        return parse(config, read_json(defaults) if defaults.exists() else config)


def parse(config: Mapping[str, Any], generation: Mapping[str, Any]) -> LanguageConfig:
    config = {key: value for key, value in config.items() if value is not None or key in _NEVER_NULL}
    generation = {key: value for key, value in generation.items() if value is not None}
    _refuse_others(config)
    stops = generation.get("eos_token_id", config.get("eos_token_id", []))
    sampling = {key: generation[key] for key in vars(Sampling()) if key in generation}
    return LanguageConfig(
        title=_TITLES[config["model_type"]],
        shape=_shape(config),
        vocabulary=_count(config, "vocab_size"),
        tied=bool(config.get("tie_word_embeddings")),
        window=_window(config),
        stop_tokens=tuple(map(int, stops if isinstance(stops, list) else [stops])),
        sampling=Sampling(**sampling if generation.get("do_sample") else sampling | {"temperature": 0.0}),
    )


def _refuse_others(config: Mapping[str, Any]) -> None:
    if config.get("model_type") not in _TITLES:
        raise InputError(f"The model_type {config.get('model_type')!r} is none of: {', '.join(_TITLES)}.")
    if "quantization_config" in config:
        raise InputError("This checkpoint is quantised. Give the one that it was made from.")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise InputError(f"npu-tts has only the activation silu, and this model has {config['hidden_act']}.")


def _count(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = config[key] if default is None else config.get(key, default)
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{key} is {value!r}")
    return value


def _positive(config: Mapping[str, Any], key: str, default: float) -> float:
    value = config.get(key, default)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{key} is {value!r}")
    return float(value)


def _shape(config: Mapping[str, Any]) -> StackShape:
    kind, width, heads = config["model_type"], _count(config, "hidden_size"), _count(config, "num_attention_heads")
    biased = _QKV if kind == "qwen2" else (*_QKV, "self_attn.o") * bool(config.get("attention_bias"))
    if kind == "llama" and config.get("mlp_bias"):
        biased += "mlp.gate", "mlp.up", "mlp.down"
    rotation = {
        "rope_theta": config.get("rope_parameters", {}).get("rope_theta", config.get("rope_theta", 10000.0)),
        "original_max_position_embeddings": config.get("max_position_embeddings"),
        **config.get("rope_scaling", config.get("rope_parameters", {})),
    }
    shape = StackShape(
        layers=_count(config, "num_hidden_layers"),
        width=width,
        ffn=_count(config, "intermediate_size"),
        heads=heads,
        kv_heads=_count(config, "num_key_value_heads", heads),
        head_dim=_count(config, "head_dim", 128 if kind == "qwen3" else width // heads),
        eps=_positive(config, "rms_norm_eps", 1e-6),
        theta=_positive(rotation, "rope_theta", 10000.0),
        qk_norm=kind == "qwen3",
        biased=biased,
    )
    return rope.scaled(shape, rotation)


def _window(config: Mapping[str, Any]) -> int | None:
    by_depth = config.get("max_window_layers", 28) < config["num_hidden_layers"]
    slides = "sliding_attention" in config["layer_types"] if "layer_types" in config else by_depth
    return _count(config, "sliding_window", 4096) if config.get("use_sliding_window") and slides else None


def open_weights(folder: Path, config: LanguageConfig, adapter: Adapter | None = None) -> Weights:
    """A tied head is read under its own name too, since an adapter may change it apart from the embeddings."""
    weights = Weights(first_of(folder, WEIGHT_FILES), config.tensors(), ties={HEAD: EMBEDDINGS} if config.tied else {})
    if adapter:
        adapter.merge_into(weights, ("", "model."))
    return weights
