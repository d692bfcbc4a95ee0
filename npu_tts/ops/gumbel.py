"""Turns uniform noise into Gumbel noise. Sizes: `width`.

uniform is (batch, width) fp32 in [0, 1), and its rows may be strided. `noisy` is (batch,), with 1 for a sampled row and
0 for a greedy row. A greedy row gets no noise, so it takes the first of tied tokens, as argmax does.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from npu_tts.ops.contract import TRITON, Call, Draw, Implementation, Launch, Operator, pieces

_TILE = 1024


def reference(uniform: Tensor, noisy: Tensor) -> Tensor:
    return uniform.clamp(min=1e-20).log_().neg_().log_().mul_(-noisy[:, None])


def plan(uniform: Tensor, noisy: Tensor) -> Launch:
    assert uniform.stride(1) == 1
    (batch, width), out = uniform.shape, uniform.new_empty(uniform.shape)
    args = uniform, noisy.contiguous(), out, uniform.stride(0)
    return Launch("sampling.gumbel", batch * pieces(width, _TILE), args, {"WIDTH": width, "TILE": _TILE}, out)


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    uniform = draw(2, c.width).float().sigmoid()
    uniform[:, 0] = 0
    yield uniform, torch.tensor([0.0, 1.0]).float()


GUMBEL = Operator("gumbel", reference, (Implementation("triton", plan, TRITON),), examples=examples)
