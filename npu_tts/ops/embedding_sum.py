"""The sum of one row from each codebook of a stacked table. Sizes: `groups`, `width`.

ids is (..., groups). `offsets` (groups,) says where each codebook starts, or is None if the ids count from the table's
start. `addend`, if any, is shaped like the result: (..., width).
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.ops.contract import TRITON, Call, Draw, Implementation, Launch, Operator, pieces

_TILE = 512


def reference(ids: Tensor, table: Tensor, offsets: Tensor | None, addend: Tensor | None) -> Tensor:
    total = F.embedding(ids if offsets is None else ids + offsets, table).sum(-2)
    return total if addend is None else total + addend


def plan(ids: Tensor, table: Tensor, offsets: Tensor | None, addend: Tensor | None) -> Launch:
    *leading, groups = ids.shape
    width = table.shape[1]
    out = table.new_empty(*leading, width)
    args = table, ids.contiguous(), offsets, None if addend is None else addend.contiguous(), out
    work = ids.numel() // groups * pieces(width, _TILE)
    return Launch("elementwise.embedding_sum", work, args, {"GROUPS": groups, "WIDTH": width, "TILE": _TILE}, out)


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    ids, table, offsets = draw(2, 1, c.groups, 5).argmax(3), draw(5 * c.groups, c.width), 5 * torch.arange(c.groups)
    yield ids, table, offsets, draw(2, 1, c.width)
    yield ids, table, offsets, None
    yield ids + offsets, table, None, draw(2, 1, c.width)


EMBEDDING_SUM = Operator("embedding_sum", reference, (Implementation("triton", plan, TRITON),), examples=examples)
