"""The steps before the matmul of a streamed convolution, with channels last. Sizes: `channels`, `width`.

x (batch, steps, channels) is multiplied by `mask` (batch, steps). The window is `past` (batch, span, channels) followed
by that product. The last `span` steps of the window are stored in `kept` for the next call. The rows of `mask`, `past`
and `kept` may be strided.

It returns the columns (batch, steps, taps, width). For each step they hold the values of the window that the kernel's
taps read, oldest first, after a leaky ReLU and any Snake. With a `lag`, it also returns the input delayed by that many
steps, to which a residual branch is added.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.ops import snake
from npu_tts.ops.contract import TRITON, Call, Draw, Implementation, Launch, Operator, pieces, tile

_TILE = 2048


class Taps(NamedTuple):
    kernel: int
    dilation: int
    width: int  # the first channels, which the convolution reads. The others are only delayed
    slope: float = 1.0  # of the leaky ReLU; 1 is none
    lag: int | None = None  # at most the span
    snake: Tensor | None = None  # (2, width): its frequency and its gain


def reference(x: Tensor, mask: Tensor, past: Tensor, kept: Tensor, taps: Taps) -> list[Tensor]:
    """The columns are a view of one window, which the CPU convolves without copying them."""
    steps, span = x.shape[1], past.shape[1]
    window = torch.cat([past, x * mask[:, :, None]], 1)
    kept.copy_(window[:, steps:])
    read = window[:, :, : taps.width]
    read = read.contiguous() if taps.slope == 1 else F.leaky_relu(read, taps.slope)
    read = read if taps.snake is None else snake.addcmul(read, *taps.snake.to(x.dtype))
    strides = (steps + span) * taps.width, taps.width, taps.dilation * taps.width, 1
    columns = read.as_strided((len(x), steps, taps.kernel, taps.width), strides)
    return [columns] if taps.lag is None else [columns, window[:, span - taps.lag :][:, :steps]]


def plan(x: Tensor, mask: Tensor, past: Tensor, kept: Tensor, taps: Taps) -> Launch:
    (batch, steps, channels), span = x.shape, past.shape[1]
    assert mask[0].is_contiguous() and past[0].is_contiguous() and kept[0].is_contiguous()
    columns, late = (
        x.new_empty(batch, steps, taps.kernel, taps.width),
        None if taps.lag is None else x.new_empty(x.shape),
    )
    args = x.contiguous(), mask, past, kept, taps.snake, columns, late, mask.stride(0), past.stride(0), kept.stride(0)
    sizes = steps, span, taps.kernel, taps.dilation, taps.lag or 0, float(taps.slope)
    rows = _TILE // tile(channels)
    constants = {"CHANNELS": channels, "WIDTH": taps.width, "TILE": tile(channels), "ROWS": rows}
    results = [columns] if late is None else [columns, late]
    return Launch("convolution.unfold", batch * pieces(span + steps, rows), (*args, *sizes), constants, results)


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    """The first chunk is shorter than its past. The second ends in the middle of its second tile."""
    longer = _TILE // tile(c.channels) + 3
    plain = (3, Taps(3, 4, c.width, 0.125, 5)), (longer, Taps(2, 1, c.width))
    for steps, taps in (*plain, *((steps, taps._replace(snake=0.5 * draw(2, c.width))) for steps, taps in plain)):
        span = (taps.kernel - 1) * taps.dilation
        mask = (torch.arange(steps) % 3 != torch.arange(2)[:, None]).to(c.dtype)
        yield draw(2, steps, c.channels), mask, draw(2, span, c.channels), draw(2, span, c.channels), taps


UNFOLD = Operator(
    "unfold",
    reference,
    (Implementation("triton", plan, TRITON, {"at most 1024 channels": lambda c: c.channels <= 1024}),),
    examples=examples,
    writes=(3,),
)
