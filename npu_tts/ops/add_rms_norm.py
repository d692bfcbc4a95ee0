"""A residual add and the RMSNorm after it. Returns (normalised sum, sum). Sizes: `width`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from npu_tts.ops import rms_norm
from npu_tts.ops.contract import CUDA, EVERY_ASCEND, NOT_ASCEND, Call, Draw, Implementation, Launch, Operator, tile


def reference(x: Tensor, residual: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm.reference(total, gain, eps), total


def ascend(x: Tensor, residual: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normalised, _, total = torch.ops.npu.npu_add_rms_norm(x, residual, gain, eps)
    return normalised, total


def native(x: Tensor, residual: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm.native(total, gain, eps), total


def plan(x: Tensor, residual: Tensor, gain: Tensor, eps: float) -> Launch:
    width, results = len(gain), (x.new_empty(x.shape), x.new_empty(x.shape))
    args = x.contiguous(), residual.contiguous(), gain, *results, eps
    return Launch("elementwise.add_rms_norm", x.numel() // width, args, {"WIDTH": width, "TILE": tile(width)}, results)


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    yield 0.01 * draw(2, 2, c.width), 0.01 * draw(2, 2, c.width), draw(c.width), 1e-4


ADD_RMS_NORM = Operator(
    "add_rms_norm",
    reference,
    (
        Implementation("npu_add_rms_norm", ascend, EVERY_ASCEND),
        Implementation("triton", plan, CUDA, {"a width of at most 8192": lambda c: c.width <= 8192}),
        Implementation("torch", native, NOT_ASCEND),
    ),
    examples=examples,
)
