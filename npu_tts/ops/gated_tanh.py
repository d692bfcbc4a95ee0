"""WaveNet's gate: tanh of the first half of x + bias, times sigmoid of the second. Sizes: `width`, of one half.

x is (batch, steps, 2 * width). bias is (batch, 2 * width), and its rows may be strided.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from npu_tts.ops.contract import TRITON, Call, Draw, Implementation, Launch, Operator, pieces, tile

_TILE = 2048


def reference(x: Tensor, bias: Tensor) -> Tensor:
    signal, gate = (x + bias[:, None]).chunk(2, 2)
    return signal.tanh() * gate.sigmoid()


def plan(x: Tensor, bias: Tensor) -> Launch:
    assert bias.stride(1) == 1
    batch, steps, width = len(x), x.shape[1], x.shape[2] // 2
    out, rows = x.new_empty(batch, steps, width), _TILE // tile(width)
    args, constants = (x.contiguous(), bias, out, bias.stride(0), steps), {"WIDTH": width, "TILE": tile(width)}
    return Launch("convolution.gated_tanh", batch * pieces(steps, rows), args, constants | {"ROWS": rows}, out)


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    yield 2 * draw(2, _TILE // tile(c.width) + 3, 2 * c.width), draw(2, 2 * c.width)


GATED_TANH = Operator(
    "gated_tanh",
    reference,
    (Implementation("triton", plan, TRITON, {"a width of at most 1024": lambda c: c.width <= 1024}),),
    examples=examples,
)
