"""KV caches that a graph can use. Their memory is fixed, and everything that varies is in device tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from npu_tts.layers.transformer import StackShape
from npu_tts.ops import PAGE, CacheView, Target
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

    def _placed(self, positions: Tensor, end: int, view: Callable[[], CacheView]) -> None:
        if (found := _PLACEMENTS.get()) is not None:
            found.append(Placement(self, positions, end, view))


class PagedCache(_Cache):
    """Holds `capacity` positions for each slot.

    The pages of a slot never move, so there is no allocator. The page table lets attention read the first `length`
    positions of any set of slots without a copy. A slice of those positions would not be contiguous.
    """

    def __init__(self, target: Target, shape: StackShape, slots: int, capacity: int) -> None:
        self._capacity = capacity
        super().__init__(target, shape, slots * capacity // PAGE, PAGE)
        self._pages = target.put(torch.arange(slots * capacity // PAGE, dtype=torch.int32).view(slots, -1))
        self._columns = target.put(torch.arange(capacity))

    def view(self, slots: Tensor, positions: Tensor, length: int) -> CacheView:
        """slots (batch,), positions (batch, tokens), all below `length`."""
        self._placed(positions, length, lambda: self.view(slots, positions, length))
        cells, spans = torch.add(positions, slots[:, None], alpha=self._capacity).flatten(), None
        if cells.is_cpu and positions.shape[1] == 1:
            spans = [slice(cell - cell % self._capacity, cell + 1) for cell in cells.tolist()]
        return CacheView(
            cells=cells,
            length=length,
            hidden=self._columns[:length] > positions[:, None, :, None],
            pages=self._pages[:, : length // PAGE].index_select(0, slots),
            spans=spans,
            shifts={},
        )

    def wipe(self, slot: int) -> None:
        """Zero a slot. This is needed only after NaN: a mask does not hide NaN, because zero times NaN is NaN."""
        pages = self._capacity // PAGE
        self._data[:, :, slot * pages : (slot + 1) * pages].zero_()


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
            shifts={},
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
        view = scratch_view(rows, self._capacity, start, tokens)._replace(shifts={})
        return tree_map_only(Tensor, self._target.put, view)
