"""KV caches that a graph can use. Their memory is fixed, and everything that varies is in device tensors."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from npu_tts.graph import Buckets
from npu_tts.graph.transfer import Upload
from npu_tts.layers.transformer import StackShape
from npu_tts.ops import PAGE, CacheView, Target
from npu_tts.ops.contract import pieces
from npu_tts.ops.short_attention import scratch_view


class Placement(NamedTuple):
    """The positions at which a step uses a cache. The self-check overwrites them, to test the end of a bucket."""

    cache: "_Cache"
    positions: Tensor  # (batch, tokens)
    end: int  # the same step is valid for any position below this
    view: Callable[[], CacheView]  # makes the view again, for the current values of `positions`


_PLACEMENTS: ContextVar[list[Placement] | None] = ContextVar("placements", default=None)


@contextmanager
def placements() -> Iterator[list[Placement]]:
    """Yield a list that collects the `Placement` of each cache view that is made in this block."""
    found: list[Placement] = []
    token = _PLACEMENTS.set(found)
    try:
        yield found
    finally:
        _PLACEMENTS.reset(token)


class _Cache:
    """`layers` holds each layer's keys and values, (pages, page size, heads, dim)."""

    def __init__(self, target: Target, shape: StackShape, pages: int, page: int) -> None:
        self._data = target.zeros(shape.layers, 2, pages, page, shape.kv_heads, shape.head_dim)
        self.layers = [(keys, values) for keys, values in self._data]

    def prepare_trial(self, length: int) -> None:
        """Make sure that the rows of a step with any positions below `length` write to different cells."""

    def _placed(self, positions: Tensor, end: int, view: Callable[[], CacheView]) -> None:
        if (found := _PLACEMENTS.get()) is not None:
            found.append(Placement(self, positions, end, view))


class PageTable:
    """Says which pages of a `PagedCache` each slot has. Each spare slot has one page, after those of the requests."""

    def __init__(self, target: Target, buckets: Buckets) -> None:
        self._buckets, self._columns = buckets, buckets.capacity // PAGE
        self.pages = buckets.pages + buckets.slots - buckets.batch_size
        self._upload = Upload(self._on_host(np.zeros((buckets.batch_size, self._columns), np.int64)), target.device)
        self.numbers, self._shifts = self._upload.tensors
        self._column_of = target.put(torch.arange(buckets.capacity)[:, None] // PAGE)
        self.spread(buckets.lengths[0])

    def _on_host(self, table: np.ndarray) -> tuple[Tensor, Tensor]:
        """The page numbers, and for each what turns a position into its cell."""
        spare = np.arange(self._buckets.pages, self.pages)[:, None].repeat(self._columns, 1)
        numbers = torch.from_numpy(np.concatenate([table, spare]))
        return numbers.int(), ((numbers - torch.arange(self._columns)) * PAGE).view(-1, 1)

    def assign(self, table: np.ndarray) -> None:
        """`table` has a row of page numbers for each request's slot."""
        self._upload.send(self._on_host(table))

    def spread(self, length: int) -> None:
        """For a warm-up or a trial: give the first slots different pages for `length` positions, as far as they go."""
        rows, step = self._buckets.batch_size, length // PAGE
        self.assign((np.arange(rows)[:, None] * step + np.arange(self._columns)) % self._buckets.pages)

    def cells(self, slots: Tensor, positions: Tensor) -> Tensor:
        """It uses lookup tables, because Ascend may run an integer division on its slow AI CPU."""
        entries = torch.add(F.embedding(positions, self._column_of)[:, :, 0], slots[:, None], alpha=self._columns)
        return (positions + F.embedding(entries, self._shifts)[:, :, 0]).flatten()


class PagedCache(_Cache):
    """One pool of pages for all slots. Attention reads a row's pages in place, through the page table.

    Caches that always hold the same positions can share a `table`, and then also a view.
    """

    def __init__(self, target: Target, shape: StackShape, buckets: Buckets, table: PageTable | None = None) -> None:
        self.table = table or PageTable(target, buckets)
        super().__init__(target, shape, self.table.pages, PAGE)
        self.position_bytes = self._data.nbytes // (self.table.pages * PAGE)
        self._columns = target.put(torch.arange(buckets.capacity))

    def view(self, slots: Tensor, positions: Tensor, length: int) -> CacheView:
        """slots (batch,), positions (batch, tokens), all below `length`."""
        self._placed(positions, length, lambda: self.view(slots, positions, length))
        pages, spans = self.table.numbers[:, : length // PAGE].index_select(0, slots), None
        if pages.is_cpu and positions.shape[1] == 1:
            spans = [_span(row, last + 1) for row, (last,) in zip(pages.tolist(), positions.tolist(), strict=True)]
        return CacheView(
            cells=self.table.cells(slots, positions),
            length=length,
            hidden=self._columns[:length] > positions[:, None, :, None],
            pages=pages,
            spans=spans,
            derived={},
        )

    def prepare_trial(self, length: int) -> None:
        self.table.spread(length)

    def wipe(self, pages: Iterable[int]) -> None:
        """Zero these pages. This is needed only after NaN: a mask does not hide NaN, because zero times NaN is NaN."""
        for page in pages:
            self._data[:, :, page].zero_()


def _span(pages: list[int], positions: int) -> slice | Tensor:
    """The cells of a row's first positions. If its pages follow each other, they can be read without a copy."""
    used = pages[: pieces(positions, PAGE)]
    if used == list(range(used[0], used[0] + len(used))):
        return slice(used[0] * PAGE, used[0] * PAGE + positions)
    return (torch.tensor(used)[:, None] * PAGE + torch.arange(PAGE)).flatten()[:positions]


class WindowCache(_Cache):
    """A ring buffer for each slot, for sliding-window attention. One call may add up to `tokens` tokens."""

    def __init__(self, target: Target, shape: StackShape, slots: int, window: int, tokens: int, positions: int) -> None:
        self._slots = slots
        self._ring = -(-(window + tokens - 1) // PAGE) * PAGE  # a call must not overwrite what its first token reads
        super().__init__(target, shape, slots * self._ring // PAGE, PAGE)
        self._pages = target.put(torch.arange(slots * self._ring // PAGE, dtype=torch.int32).view(slots, -1))
        # These lookup tables keep integer remainders out of the step. Ascend may run those on its slow AI CPU.
        position = torch.arange(positions)[:, None]
        age = (position - torch.arange(self._ring)) % self._ring
        self._hidden = target.put((age >= window) | (age > position))
        self._cell = target.put(position[:, 0] % self._ring)

    def view(self, slots: Tensor, positions: Tensor) -> CacheView:
        """slots (batch,), positions (batch, tokens)."""
        self._placed(positions, len(self._cell), lambda: self.view(slots, positions))
        cells = self._cell.index_select(0, positions.flatten()).view_as(positions)
        return CacheView(
            cells=torch.add(cells, slots[:, None], alpha=self._ring).flatten(),
            length=self._ring,
            hidden=self._hidden.index_select(0, positions.flatten()).view(len(slots), 1, -1, self._ring),
            pages=self._pages.index_select(0, slots),
            derived={},
        )

    def by_slot(self) -> list[Tensor]:
        """The whole cache as tensors whose first dimension is the slot."""
        return [half.view(self._slots, -1) for layer in self.layers for half in layer]


class ScratchCache(_Cache):
    """A short cache that each step fills from the start. So it has an entry for each batch row, not for each slot."""

    def __init__(self, target: Target, shape: StackShape, rows: int, capacity: int) -> None:
        super().__init__(target, shape, rows, capacity)
        self._target, self._capacity = target, capacity

    def view(self, rows: int, start: int, tokens: int) -> CacheView:
        """The view is constant, so build it before capture. Its length is exact, so old entries are never read."""
        view = scratch_view(rows, self._capacity, start, tokens)._replace(derived={})
        return tree_map_only(Tensor, self._target.put, view)
