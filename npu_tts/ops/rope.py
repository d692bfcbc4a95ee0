"""Half-rotation RoPE of queries and keys. Sizes: `head_dim`.

q and k are (batch, tokens, heads, dim) and may be overwritten. cos and sin are (batch, tokens, 1, dim), with the
real batch size: the Ascend kernel does not broadcast them.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from npu_tts.ops.attention import COMMON_HEADS
from npu_tts.ops.contract import EVERY_ASCEND, Call, Draw, Implementation, Operator


def reference(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return x * cos + torch.cat([-high, low], -1) * sin

    return rotate(q), rotate(k)


def ascend(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The alternative, npu_rotary_mul, needs one call for each tensor and cannot be captured on 310P."""
    return torch.ops.npu.npu_apply_rotary_pos_emb(q, k, cos, sin, "BSND", "half")


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    angles = draw(2, 3, 1, c.head_dim // 2).repeat(1, 1, 1, 2)
    yield draw(2, 3, 4, c.head_dim), draw(2, 3, 2, c.head_dim), angles.cos(), angles.sin()


ROPE = Operator(
    "rope",
    reference,
    (Implementation("npu_apply_rotary_pos_emb", ascend, EVERY_ASCEND, COMMON_HEADS),),
    examples=examples,
    overwrites=(0, 1),
)
