"""A linear layer on int8 weights, with a scale for each output. Sizes: `inputs`, `outputs`.

weight is (outputs, inputs) int8. scale is (outputs,), in the dtype of x. Activations are not quantised.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.ops.contract import HALF, Call, Draw, Implementation, Launch, Operator, on_ascend, pieces

_TILE = {"ROWS": 16, "COLUMNS": 32, "DEPTH": 128}


def quantise(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the int8 weight and its scale. The scale is rounded to `dtype` first, so its rounding adds no error."""
    scale = (weight.abs().amax(1).float() / 127).clamp(min=2**-24).to(dtype)  # the smallest float16
    return (weight / scale.float()[:, None]).round_().clamp_(-127, 127).to(torch.int8), scale


def reference(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """The scale is applied before the matmul, because sums of the unscaled integers would overflow float16."""
    return F.linear(x, weight.to(x.dtype) * scale[:, None])


def ascend(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """Huawei advises a transposed view for per-output scales, and allows NZ weights only with its graph compiler."""
    return torch.ops.npu.npu_weight_quant_batchmatmul(x.flatten(0, -2), weight.T, scale).unflatten(0, x.shape[:-1])


def native(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return torch._weight_int8pack_mm(x.flatten(0, -2).contiguous(), weight, scale).unflatten(0, x.shape[:-1])


def plan(x: Tensor, weight: Tensor, scale: Tensor) -> Launch:
    outputs, inputs = weight.shape
    tokens, out = x.numel() // inputs, x.new_empty(*x.shape[:-1], outputs)
    work = pieces(tokens, _TILE["ROWS"]) * pieces(outputs, _TILE["COLUMNS"])
    sizes = {"INPUTS": inputs, "OUTPUTS": outputs, **_TILE}
    return Launch("cuda.int8_linear", work, (x.contiguous(), weight, scale, out, tokens), sizes, out)


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    yield draw(2, 9, c.inputs), *quantise(draw(c.outputs, c.inputs), c.dtype)


INT8_LINEAR = Operator(
    "int8_linear",
    reference,
    (
        Implementation(
            "npu_weight_quant_batchmatmul",
            ascend,
            on_ascend(HALF),
            {"at most 65535 inputs and outputs": lambda c: max(c.inputs, c.outputs) <= 65535},
        ),
        Implementation("triton", plan, {"cuda": HALF}),
        # PyTorch's kernel is vectorised only for bfloat16, and does not handle a remainder of inputs.
        Implementation(
            "torch", native, {"cpu": (torch.bfloat16,)}, {"inputs in steps of 16": lambda c: c.inputs % 16 == 0}
        ),
    ),
    examples=examples,
)
