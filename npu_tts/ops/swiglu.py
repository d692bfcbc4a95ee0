"""SwiGLU over a merged projection whose first half is the gate. Sizes: `width`, of both halves together."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.ops.contract import (
    CUDA,
    EVERY_ASCEND,
    Call,
    Draw,
    Implementation,
    Launch,
    Operator,
    on_reduced_chips,
    pieces,
)

_TILE = 1024


def reference(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def ascend(gate_up: Tensor) -> Tensor:
    return torch.ops.npu.npu_swiglu(gate_up, -1)


def plan(gate_up: Tensor) -> Launch:
    width = gate_up.shape[-1] // 2
    out = gate_up.new_empty(*gate_up.shape[:-1], width)
    work = out.numel() // width * pieces(width, _TILE)
    return Launch("elementwise.swiglu", work, (gate_up.contiguous(), out), {"WIDTH": width, "TILE": _TILE}, out)


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    yield (3 * draw(2, 2, c.width),)


_LIMITS = on_reduced_chips("a width that 32 divides", lambda c: c.width % 32 == 0)  # vllm-ascend has the same limit
SWIGLU = Operator(
    "swiglu",
    reference,
    (Implementation("npu_swiglu", ascend, EVERY_ASCEND, _LIMITS), Implementation("triton", plan, CUDA)),
    examples=examples,
)
