"""One Euler step of a flow solver, with classifier-free guidance. Sizes: `size`, the number of values in a row.

velocity is (2 * batch, size), with the conditional rows first. Its rows may be strided. x is (batch, size) and guidance
is (batch,), both fp32. It returns the new x twice: in fp32, and in the dtype of velocity.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from npu_tts.ops.contract import TRITON, Call, Draw, Implementation, Launch, Operator, tile


def reference(velocity: Tensor, x: Tensor, guidance: Tensor, step: float) -> tuple[Tensor, Tensor]:
    both = velocity.float().unflatten(0, (2, -1))
    # The unconditional velocity is first replaced by the projection of the conditional velocity onto it.
    dots = (both * both[1]).sum(2, keepdim=True)
    guided = torch.lerp(both[1] * (dots[0] / (dots[1] + 1e-8)), both[0], guidance[:, None])
    moved = torch.add(x, guided, alpha=-step)
    return moved, moved.to(velocity.dtype)


def plan(velocity: Tensor, x: Tensor, guidance: Tensor, step: float) -> Launch:
    assert velocity.stride(1) == 1
    results, size = (x.new_empty(x.shape), velocity.new_empty(x.shape)), x.shape[1]
    args = velocity, x.contiguous(), guidance.contiguous(), *results, velocity.stride(0), step
    return Launch("elementwise.flow_step", len(x), args, {"SIZE": size, "TILE": tile(size)}, results)


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    velocity = draw(2, 3, c.size) + draw(3, c.size)  # the branches are alike, as a model's are
    yield velocity.flatten(0, 1), draw(3, c.size).float(), torch.tensor([2.0, 1.0, 0.3]).float(), 0.4


FLOW_STEP = Operator(
    "flow_step",
    reference,
    (Implementation("triton", plan, TRITON, {"rows of at most 2048": lambda c: c.size <= 2048}),),
    examples=examples,
)
