"""A residual add and the LayerNorm after it, over the last dimension. Sizes: `width`.

`add_layer_norm` returns the norm. `pre_layer_norm` also returns the sum, which a pre-norm block needs as its residual.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.ops.contract import EVERY_ASCEND, Call, Draw, Implementation, Operator
from npu_tts.ops.rms_norm import WIDE_ROWS


def reference(x: Tensor, residual: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x + residual, gain.shape, gain.to(x.dtype), bias.to(x.dtype), eps)


def ascend(x: Tensor, residual: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
    return torch.ops.npu.npu_add_layer_norm(x, residual, gain, bias, eps)[0]


def with_sum(x: Tensor, residual: Tensor, gain: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return F.layer_norm(total, gain.shape, gain.to(x.dtype), bias.to(x.dtype), eps), total


def ascend_with_sum(x: Tensor, residual: Tensor, gain: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normalised, _, _, total = torch.ops.npu.npu_add_layer_norm(x, residual, gain, bias, eps, additional_output=True)
    return normalised, total


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    yield 0.01 * draw(2, 2, c.width), 0.01 * draw(2, 2, c.width) + 0.01, draw(c.width), draw(c.width), 1e-4


ADD_LAYER_NORM = Operator(
    "add_layer_norm",
    reference,
    (Implementation("npu_add_layer_norm", ascend, EVERY_ASCEND, WIDE_ROWS),),
    examples=examples,
)
PRE_LAYER_NORM = Operator(
    "pre_layer_norm",
    with_sum,
    (Implementation("npu_add_layer_norm", ascend_with_sum, EVERY_ASCEND, WIDE_ROWS),),
    examples=examples,
)
