"""RMSNorm over the last dimension. Sizes: `width`."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.ops.contract import EVERY_ASCEND, NOT_ASCEND, Call, Draw, Implementation, Operator, on_reduced_chips


def reference(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * gain


def ascend(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return torch.ops.npu.npu_rms_norm(x, gain, eps)[0]


@functools.cache
def _constants(width: int, eps: float) -> tuple[Tensor, ...]:
    return torch.tensor([(width * eps) ** 0.5, 0], dtype=torch.float32, device="cpu").unbind()


def _by_length(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """This takes four calls and wraps no Python scalar. On the CPU, PyTorch's `rms_norm` takes twice as many."""
    width = x.shape[-1]
    floor, zero = _constants(width, eps)
    return torch.addcmul(zero, x / torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor), gain, value=width**0.5)


def native(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """This is not used on Ascend, where torch-npu splits `rms_norm` into eight kernels."""
    if x.dtype is torch.float32 and x.is_cpu:
        return _by_length(x, gain, eps)
    return F.rms_norm(x, gain.shape, gain, eps) if gain.dim() == 1 else F.rms_norm(x, x.shape[-1:], None, eps) * gain


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    yield 0.01 * draw(2, 2, c.width), draw(c.width), 1e-4


WIDE_ROWS = on_reduced_chips("rows of at least 32 bytes", lambda c: c.width * c.dtype.itemsize >= 32)
RMS_NORM = Operator(
    "rms_norm",
    reference,
    (Implementation("npu_rms_norm", ascend, EVERY_ASCEND, WIDE_ROWS), Implementation("torch", native, NOT_ASCEND)),
    examples=examples,
)
