"""The layers of a flow that keep what they computed for earlier frames: attention, and causal convolutions.

Both write each frame's values at its *cell* of a paged table, and read earlier frames from there. So a flow has no
other state, a call may begin at any frame, and requests may share pages. Signals are (rows, frames, channels).
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from npu_tts import ops
from npu_tts.layers.linear import Linear
from npu_tts.ops import PAGE, CacheView, Target, kv_write
from npu_tts.ops.contract import REDUCED, Kernel

SITE = "flow"


class FlowTables:
    """A table (cells, width) for each of `widths`, in one allocation. The first page stays zero, for padding."""

    def __init__(self, target: Target, widths: Sequence[int], pages: int) -> None:
        ends = [pages * PAGE * width for width in accumulate(widths, initial=0)]
        memory = target.zeros(ends[-1])
        self._tables = [memory[start:end].view(pages * PAGE, -1) for start, end in pairwise(ends)]
        self.take = iter(self._tables).__next__  # gives them in the order of `widths`

    def wipe(self, spans: Iterable[range]) -> None:
        """Zero these pages. A mask does not hide NaN."""
        for span in spans:
            for table in self._tables:
                table[span.start * PAGE : span.stop * PAGE].zero_()


class FlowView(NamedTuple):
    """Where one call writes and reads."""

    attention: CacheView
    window: Tensor  # (rows, span + frames): the cells of the call's frames, after those of the `span` before them

    @classmethod
    def of(cls, pages: Tensor, window: Tensor, hidden: Tensor) -> "FlowView":
        cells = window[:, -hidden.shape[2] :].flatten()
        return cls(CacheView(cells, hidden.shape[3], hidden, pages, derived={}), window)


def taps_of(window: Tensor, frames: int, taps: int) -> Tensor:
    """The cells that a causal convolution reads, (rows, frames, taps)."""
    return window[:, -(frames + taps - 1) :].unfold(1, taps, 1).contiguous()


def remembered(target: Target, table: Tensor) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """A function that stores a signal at its cells, and returns the table's rows at the cells that it is asked for."""

    def store_and_read(x: Tensor, cells: Tensor, wanted: Tensor) -> Tensor:
        target.store(x.flatten(0, 1), table, cells)
        return table.index_select(0, wanted.flatten()).view(*wanted.shape, -1)

    return store_and_read


def cached_conv(target: Target, table: Tensor, weight: Tensor, bias: Tensor) -> Callable[..., Tensor]:
    """A causal Conv1d, as a function of the signal, its cells and `taps_of`. The read gives the matmul its columns."""
    read = remembered(target, table)
    linear = Linear(target, SITE, weight.transpose(1, 2).flatten(1), several=True, bias=bias)
    return lambda x, cells, taps: linear(read(x, cells, taps).flatten(2))


def _writer(target: Target) -> Kernel:
    if target.hardware in REDUCED:
        return kv_write.in_one_scatter(target.chooser(SITE))
    write = target.choose(ops.KV_WRITE, SITE)
    return lambda k, v, keys, values, view: write(k, v, keys, values, view.cells)


class CachedAttention:
    """Self-attention with its projections. It takes two tables. `qkv` is (3, heads * dim, width).

    One batched matmul gives q, k and v each in one piece, so no kernel has to split them.
    """

    def __init__(
        self, target: Target, tables: FlowTables, heads: int, qkv: Tensor, out: Linear, bias: Tensor | None = None
    ) -> None:
        self._qkv, self._out, self._heads = target.put(qkv.mT), out, (heads, qkv.shape[1] // heads)
        self._bias = None if bias is None else target.put(bias[:, None])
        self._cache = [tables.take().view(-1, PAGE, *self._heads) for _ in "kv"]
        self._write = _writer(target)
        sizes = {"heads": heads, "kv_heads": heads, "head_dim": self._heads[1]}
        self._attend = target.choose(ops.ATTENTION, SITE, None, tokens=2, paged=True, **sizes)

    def __call__(self, x: Tensor, view: FlowView, rotate: Callable[[Tensor], object] | None = None) -> Tensor:
        """`rotate` changes q and k in place. It gets them as (2, rows * frames, heads, dim)."""
        qkv = torch.matmul(x.flatten(0, 1), self._qkv)
        qkv = (qkv if self._bias is None else qkv.add_(self._bias)).unflatten(2, self._heads)
        if rotate:
            rotate(qkv[:2])
        self._write(qkv[1], qkv[2], *self._cache, view.attention)
        return self._out(self._attend(qkv[0].unflatten(0, x.shape[:2]), *self._cache, view.attention))
