"""All that lies between two streamed convolutions, with channels last. Sizes: `channels`.

x (batch, steps, channels) is the last convolution's result without its bias. The sum of x, that bias and any `skip` is
scaled and shifted, and goes through Snake. `past` (batch, span, channels) is put in front, and the last `span` steps of
that window are stored in `kept` for the next call. The rows of `past` and `kept` may be strided.

It returns the window. With a `past` it also returns the sum, which is the skip connection of a residual unit.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_tts.ops import snake
from npu_tts.ops.contract import TRITON, Call, Draw, Implementation, Launch, Operator, pieces, tile

_TILE = 2048


class Pointwise(NamedTuple):
    """The flags say which rows of the table change anything. The kernel applies them all, since that costs nothing."""

    table: Tensor  # (5, channels): the bias, the scale, the shift, and Snake's frequency and gain
    scales: bool
    has_snake: bool


def reference(
    x: Tensor, skip: Tensor | None, each: Pointwise, past: Tensor | None, kept: Tensor | None
) -> list[Tensor]:
    bias, scale, shift, frequency, gain = each.table.to(x.dtype)
    total = x + bias if skip is None else (x + bias).add_(skip)
    window = torch.addcmul(shift, total, scale) if each.scales else total
    window = snake.addcmul(window, frequency, gain) if each.has_snake else window
    if past is None or kept is None:
        return [window]
    window = torch.cat([past, window], 1)
    kept.copy_(window[:, x.shape[1] :])
    return [window, total]


def plan(x: Tensor, skip: Tensor | None, each: Pointwise, past: Tensor | None, kept: Tensor | None) -> Launch:
    (batch, steps, channels), span = x.shape, 0 if past is None else past.shape[1]
    assert past is None or kept is None or (past[0].is_contiguous() and past.stride() == kept.stride())
    window, total = x.new_empty(batch, span + steps, channels), None if past is None else x.new_empty(x.shape)
    args = x.contiguous(), None if skip is None else skip.contiguous(), each.table, past, kept, window, total
    sizes, rows = (0 if past is None else past.stride(0), steps, span), _TILE // tile(channels)
    constants = {"CHANNELS": channels, "TILE": tile(channels), "ROWS": rows}
    results = [window] if total is None else [window, total]
    return Launch("convolution.conv_input", batch * pieces(span + steps, rows), (*args, *sizes), constants, results)


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    """The first chunk is shorter than its past. The others end in the middle of their second tile."""
    longer, each = _TILE // tile(c.channels) + 3, Pointwise(0.5 * draw(5, c.channels), True, True)
    for steps, span, has_skip in ((2, 5, True), (longer, 1, False), (longer, 0, False), (2, 0, True)):
        history = (draw(2, span, c.channels) if span else None for _ in range(2))
        yield draw(2, steps, c.channels), draw(2, steps, c.channels) if has_skip else None, each, *history


CONV_INPUT = Operator(
    "conv_input",
    reference,
    (Implementation("triton", plan, TRITON, {f"at most {_TILE} channels": lambda c: c.channels <= _TILE}),),
    examples=examples,
    writes=(4,),
)
