"""SwiGLU over a merged projection, gate first. Sizes: `width`, of both halves together."""

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.ops.contract import EVERY_ASCEND, Form, Operator


def reference(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def ascend(gate_up: Tensor) -> Tensor:
    return torch.ops.npu.npu_swiglu(gate_up, -1)


# Huawei documents it for 910B alone. The other chips and the 310P limit follow vllm-ascend's use of it.
SWIGLU = Operator(
    "swiglu",
    reference,
    (
        Form(
            "npu_swiglu",
            ascend,
            EVERY_ASCEND,
            {"a width that 32 divides on 310P": lambda c: c.hardware != "310P" or c.width % 32 == 0},
        ),
    ),
)
