"""Writes rows of a model's state, at indices that a device tensor gives.

state is (slots, ...) in a float dtype, rows is (batch,), and values is (batch, ...). No row may appear twice.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from npu_tts.ops.contract import FLOATS, Call, Draw, Implementation, Operator, on_ascend


def reference(values: Tensor, state: Tensor, rows: Tensor) -> None:
    state.index_copy_(0, rows, values if values.dtype == state.dtype else values.to(state.dtype))


def scatter(values: Tensor, state: Tensor, rows: Tensor) -> None:
    """The chips with fewer operators run `index_copy_` on their slow AI CPU, and this on the AI Core."""
    torch.ops.npu.npu_scatter_nd_update_(state, rows[:, None], values.contiguous())


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    yield draw(2, 3, 7), 0.01 * draw(5, 3, 7), torch.tensor([4, 1])


STORE_ROWS = Operator(
    "store_rows",
    reference,
    (Implementation("npu_scatter_nd_update_", scatter, on_ascend(FLOATS, operators="reduced")),),
    examples=examples,
    writes=(1,),
)
