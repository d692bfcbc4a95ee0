"""transformers' kinds of RoPE scaling, each as a divisor for every rate and one gain on the tables."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from npu_tts.errors import InputError
from npu_tts.layers.transformer import StackShape


def _llama3(shape: StackShape, rope: Mapping[str, Any]) -> Tensor:
    turns = shape.rates().double() * rope["original_max_position_embeddings"] / (2 * math.pi)
    return (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])


def _yarn(shape: StackShape, rope: Mapping[str, Any]) -> Tensor:
    def pair(turns: float) -> float:
        """The pair of dimensions that turns so often within the trained length."""
        length = rope["original_max_position_embeddings"]
        return shape.head_dim / 2 * math.log(length / (2 * math.pi * turns), shape.theta)

    first, last = pair(rope.get("beta_fast") or 32), pair(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, shape.head_dim - 1)
    return 1 - (torch.arange(shape.head_dim // 2).double() - first) / ((last - first) or 0.001)


def _yarn_gain(rope: Mapping[str, Any]) -> float:
    def gain(weight: float = 1) -> float:
        return 1 + 0.1 * weight * math.log(max(rope["factor"], 1))

    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    weighted = rope.get("mscale") and rope.get("mscale_all_dim")
    return gain(rope["mscale"]) / gain(rope["mscale_all_dim"]) if weighted else gain()


# For each pair of dimensions, the share of its rate that is not slowed down.
_KEPT = {"linear": lambda shape, rope: torch.zeros(shape.head_dim // 2), "llama3": _llama3, "yarn": _yarn}


def scaled(shape: StackShape, rope: Mapping[str, Any]) -> StackShape:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return shape
    if kind not in _KEPT:  # dynamic and longrope change the rates as a sequence grows, under keys already cached
        raise InputError(f"npu-tts lacks the RoPE scaling {kind!r}. It has: {', '.join(_KEPT)}.")
    kept = _KEPT[kind](shape, rope).clamp(0, 1)
    divisors = 1 / (kept + (1 - kept) / rope["factor"])
    return replace(shape, rope_factors=tuple(divisors.tolist()), rope_gain=_yarn_gain(rope) if kind == "yarn" else 1.0)
