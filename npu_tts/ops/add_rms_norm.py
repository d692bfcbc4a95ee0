"""A residual add and the RMSNorm after it. Returns (normalised sum, sum)."""

import torch
from torch import Tensor

from npu_tts.ops import rms_norm
from npu_tts.ops.contract import EVERY_ASCEND, NOT_ASCEND, Form, Operator


def reference(x: Tensor, residual: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm.reference(total, gain, eps), total


def ascend(x: Tensor, residual: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    normalised, _, total = torch.ops.npu.npu_add_rms_norm(x, residual, gain, eps)
    return normalised, total


def native(x: Tensor, residual: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm.native(total, gain, eps), total


ADD_RMS_NORM = Operator(
    "add_rms_norm", reference, (Form("npu_add_rms_norm", ascend, EVERY_ASCEND), Form("torch", native, NOT_ASCEND))
)
