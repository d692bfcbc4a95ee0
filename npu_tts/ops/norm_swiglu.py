"""The first half of an MLP: a residual add, RMSNorm, the gate-up projection and SwiGLU. Sizes: `width`, `ffn`.

x and residual are (batch, tokens, width). weight is (2 * ffn, width), the gate first, with the norm's gain folded in.
It returns the activation (batch, tokens, ffn) and the sum.

The kernel saves fixed costs, so it wins for a few rows. For many, a timing should find the parts faster.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.ops import add_rms_norm, swiglu
from npu_tts.ops.contract import TRITON, Call, Draw, Implementation, Kernel, Launch, Operator, pieces

_ROWS, _DEPTH = 32, 128
_CUBE_CORES = 20


@functools.cache
def _ones(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.ones(width, dtype=dtype).to(device)


def _in_steps(
    add_norm: Kernel, activate: Kernel, x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    normalised, total = add_norm(x, residual, _ones(x.shape[-1], x.dtype, x.device), eps)
    return activate(F.linear(normalised, weight.to(x.dtype))), total


def parts(choose: Callable[..., Kernel], c: Call) -> Kernel:
    add_norm, activate = choose(add_rms_norm.ADD_RMS_NORM, width=c.width), choose(swiglu.SWIGLU, width=2 * c.ffn)
    return functools.partial(_in_steps, add_norm, activate)


def plan(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Launch:
    ffn, width = len(weight) // 2, weight.shape[1]
    rows, results = x.numel() // width, (x.new_empty(*x.shape[:-1], ffn), x.new_empty(x.shape))
    args = x.contiguous(), residual.contiguous(), weight, *results, rows, eps
    columns = 256 if 128 * _CUBE_CORES < ffn <= 256 * _CUBE_CORES else 128  # so that no core takes a second item
    columns, depth = (128, 32) if x.dtype == torch.float32 else (columns, _DEPTH)  # to fit a GPU's shared memory
    sizes = {"WIDTH": width, "FFN": ffn, "ROWS": 16 if rows <= 16 else _ROWS, "COLUMNS": columns, "DEPTH": depth}
    return Launch("matmul.norm_swiglu", pieces(rows, _ROWS) * pieces(ffn, columns), args, sizes, results)


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    weight = draw(2 * c.ffn, c.width) / c.width**0.5
    for shape in ((1, 3, c.width), (3, 11, c.width)):
        yield 0.01 * draw(*shape), 0.01 * draw(*shape), weight, 1e-4


NORM_SWIGLU = Operator(
    "norm_swiglu",
    functools.partial(_in_steps, add_rms_norm.reference, swiglu.reference),
    (Implementation("triton", plan, TRITON),),
    parts,
    examples,
)
