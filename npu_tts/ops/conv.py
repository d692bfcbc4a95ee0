"""Convolutions with channels last, no padding and no bias. Sizes: `channels`, `taps`, and for `conv` also `outputs`.

window is (batch, (taps - 1) * dilation + steps, channels), and the result is (batch, steps, outputs). weight is
(outputs, taps, channels), or (taps, channels) if it is depthwise.

On a 910B, CANN's convolution is four kernels, and it lays its whole weight out again at each call. So matmuls win while
the weight is larger than the signal. For a long signal they lose, because they copy it once for each tap.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.ops.contract import EVERY_ASCEND, TRITON, Call, Draw, Implementation, Launch, Operator, pieces, tile

_TILE = 2048


def reference(window: Tensor, weight: Tensor, dilation: int) -> Tensor:
    """As a 2-D convolution, which a CPU and CUDA run with channels last and no copy."""
    if weight.dim() == 2 and window.dtype == torch.float64:  # in that dtype torch takes one channel at a time
        steps = window.shape[1] - (len(weight) - 1) * dilation
        out = window[:, :steps] * weight[0]
        for tap in range(1, len(weight)):
            out.addcmul_(window[:, tap * dilation :][:, :steps], weight[tap])
        return out
    groups, kernel = (1, weight.permute(0, 2, 1)) if weight.dim() == 3 else (weight.shape[1], weight.T[:, None])
    x, kernel = window.transpose(1, 2)[:, :, None], kernel[:, :, None].to(window.dtype)
    return F.conv2d(x, kernel, dilation=(1, dilation), groups=groups)[:, :, 0].transpose(1, 2)


def _taps(x: Tensor, taps: int, dilation: int, width: int, sideways: int = 0) -> Tensor:
    """A view (batch, steps, taps, width) of what each step reads. Each tap lies `sideways` channels after the last."""
    batch, length, channels = x.shape
    strides = length * channels, channels, dilation * channels + sideways, 1
    return x.as_strided((batch, length - (taps - 1) * dilation, taps, width), strides)


def matmul(window: Tensor, weight: Tensor, dilation: int) -> Tensor:
    (outputs, taps, channels), window = weight.shape, window.contiguous()
    if outputs == 1:  # multiply first, since the products are fewer than the channels
        return _taps(F.linear(window, weight[0]), taps, dilation, 1, sideways=1).sum(2)
    return F.linear(_taps(window, taps, dilation, channels).contiguous().flatten(2), weight.flatten(1))


def plan(window: Tensor, weight: Tensor, dilation: int) -> Launch:
    (batch, length, channels), taps = window.shape, len(weight)
    steps, rows = length - (taps - 1) * dilation, _TILE // tile(channels)
    out, constants = (
        window.new_empty(batch, steps, channels),
        {"CHANNELS": channels, "TILE": tile(channels), "ROWS": rows},
    )
    args = window.contiguous(), weight, out, steps, taps, dilation
    return Launch("convolution.depthwise_conv", batch * pieces(steps, rows), args, constants, out)


def depthwise_examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    """Its steps end in the middle of a tile."""
    steps = _TILE // tile(c.channels) + 3
    yield draw(2, 3 * (c.taps - 1) + steps, c.channels), draw(c.taps, c.channels), 3


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    yield draw(2, 3 * (c.taps - 1) + 9, c.channels), draw(c.outputs, c.taps, c.channels) / c.channels**0.5, 3


_LIMITS = {f"at most {_TILE} channels": lambda c: c.channels <= _TILE}
DEPTHWISE_CONV = Operator(
    "depthwise_conv", reference, (Implementation("triton", plan, TRITON, _LIMITS),), examples=depthwise_examples
)
CONV = Operator("conv", reference, (Implementation("matmul", matmul, EVERY_ASCEND),), examples=examples)
