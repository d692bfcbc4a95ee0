"""Snake and SnakeBeta: x + gain * sin(frequency * x)^2.

x is (batch, channels, time). frequency and gain are (channels, 1), computed once at load.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from npu_tts.ops.contract import EVERY_ASCEND, NOT_ASCEND, TRITON, Call, Draw, Implementation, Launch, Operator, pieces

_TILE = 2048
_COLUMNS = (32, 256, _TILE)  # a vocoder has both short and long channels. Each tile shape is compiled separately


def reference(x: Tensor, frequency: Tensor, gain: Tensor) -> Tensor:
    return x + gain * torch.sin(frequency * x).square()


def addcmul(x: Tensor, frequency: Tensor, gain: Tensor) -> Tensor:
    """torch-npu has no Snake kernel. This takes four of its ordinary kernels and one temporary tensor."""
    wave = (frequency * x).sin_()
    return torch.addcmul(x, wave.mul_(wave), gain)


def plan(x: Tensor, frequency: Tensor, gain: Tensor) -> Launch:
    batch, channels, time = x.shape
    columns = next((columns for columns in _COLUMNS if time <= 2 * columns), _TILE)
    rows, out = _TILE // columns, x.new_empty(x.shape)
    work = batch * pieces(channels, rows) * pieces(time, columns)
    args = x.contiguous(), frequency, gain, out, channels, time
    return Launch("elementwise.snake", work, args, {"ROWS": rows, "COLUMNS": columns}, out)


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    """There is one example for each tile shape. Its channels and its time both end in the middle of a tile."""
    for columns in _COLUMNS:
        channels = _TILE // columns + 1
        yield 2 * draw(2, channels, columns + 3), 2 * draw(channels, 1), draw(channels, 1)


SNAKE = Operator(
    "snake",
    reference,
    (Implementation("triton", plan, TRITON), Implementation("addcmul", addcmul, EVERY_ASCEND | NOT_ASCEND)),
    examples=examples,
)
