"""RMSNorm over the last dimension. Sizes: `width`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.ops.contract import EVERY_ASCEND, NOT_ASCEND, Form, Operator


def reference(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * gain


def ascend(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return torch.ops.npu.npu_rms_norm(x, gain, eps)[0]


def native(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Not for Ascend, where torch-npu splits this call into eight kernels."""
    return F.rms_norm(x, gain.shape, gain, eps)


RMS_NORM = Operator(
    "rms_norm",
    reference,
    (
        Form(
            "npu_rms_norm",
            ascend,
            EVERY_ASCEND,
            {"rows of 32 bytes on 310P": lambda c: c.hardware != "310P" or c.width * c.dtype.itemsize >= 32},
        ),
        Form("torch", native, NOT_ASCEND),
    ),
)
