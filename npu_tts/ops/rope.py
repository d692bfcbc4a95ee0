"""Half-rotation RoPE of queries and keys. Sizes: `head_dim`.

q and k are (batch, tokens, heads, dim) and may be overwritten. cos and sin are (batch, tokens, 1, dim), with the
real batch size: the Ascend kernel does not broadcast them.
"""

import torch
from torch import Tensor

from npu_tts.ops.attention import COMMON_HEADS
from npu_tts.ops.contract import EVERY_ASCEND, Form, Operator


def reference(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return x * cos + torch.cat([-high, low], -1) * sin

    return rotate(q), rotate(k)


def ascend(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Preferred to npu_rotary_mul, which takes a call per tensor and cannot be captured on 310P."""
    return torch.ops.npu.npu_apply_rotary_pos_emb(q, k, cos, sin, "BSND", "half")


ROPE = Operator("rope", reference, (Form("npu_apply_rotary_pos_emb", ascend, EVERY_ASCEND, COMMON_HEADS),))
