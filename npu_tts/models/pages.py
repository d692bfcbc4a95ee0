"""Hands out the pages of a KV cache, which all requests share."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from npu_tts.graph import Buckets
from npu_tts.ops import PAGE
from npu_tts.ops.contract import pieces


class PagePool:
    """A request reserves the most pages that it can need, and takes them as its speech grows. So it always finishes.

    The whole pages at the start of a prompt can be shared. Each has a key, which stands for all that the model has read
    up to the page's end. When no request uses such a page, it keeps its contents until the memory is needed.
    """

    def __init__(self, buckets: Buckets) -> None:
        self.size = buckets.pages
        # Each slot's pages. The columns after its last page repeat its first: a mask hides them, but not their NaN.
        self.table = np.zeros((buckets.batch_size, buckets.capacity // PAGE), np.int64)
        self.changed = False  # since the device got the table
        self._free = list(reversed(range(self.size)))
        self._idle: dict[int, None] = {}  # the shared pages that nobody uses, the oldest first
        self._users: Counter[int] = Counter()
        self._pages: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}
        self._held: dict[int, list[int]] = {}  # by slot
        self._reserved: dict[int, int] = {}  # by slot: the pages that it has not taken yet

    @property
    def available(self) -> int:
        """The pages that no request holds or has reserved."""
        return len(self._free) + len(self._idle) - sum(self._reserved.values())

    def open(self, slot: int, positions: int, keys: Sequence[Hashable] = ()) -> int | None:
        """Reserve room for `positions`. Returns how many of them shared pages hold, or None if there is no room."""
        shared: list[int] = []
        while len(shared) < len(keys) and keys[len(shared)] in self._pages:
            shared.append(self._pages[keys[len(shared)]])
        needed = pieces(positions, PAGE) - len(shared)
        if needed + sum(page in self._idle for page in shared) > self.available:
            return None
        self._held[slot], self._reserved[slot] = [], needed
        for page in shared:
            self._idle.pop(page, None)
            self._append(slot, page)
        return len(shared) * PAGE

    def extend(self, slot: int, positions: int) -> bool:
        """Reserve room for this many positions in all, if there is that much."""
        more = max(0, pieces(positions, PAGE) - len(self._held[slot]) - self._reserved[slot])
        if fits := more <= self.available:
            self._reserved[slot] += more
        return fits

    def grow(self, slot: int, positions: int) -> None:
        """Give the slot its pages for this many positions, which must be within its reservation."""
        while len(self._held[slot]) * PAGE < positions:
            assert self._reserved[slot]
            self._reserved[slot] -= 1
            if not self._free:
                self._forget(next(iter(self._idle)))
            self._append(slot, self._free.pop())

    def share(self, slot: int, keys: Sequence[Hashable]) -> None:
        """Offer the slot's first pages to later requests. They must be complete, and hold no NaN."""
        for key, page in zip(keys, self._held[slot], strict=False):
            if key not in self._pages:
                self._pages[key], self._keys[page] = page, key

    def close(self, slot: int) -> list[int]:
        """Take back the slot's pages. Returns those that were its own alone."""
        del self._reserved[slot]
        held = self._held.pop(slot)
        for page in reversed(held):  # so the end of a prefix is forgotten before its start
            self._users[page] -= 1
            if page not in self._keys:
                self._free.append(page)
            elif not self._users[page]:
                self._idle[page] = None
        return [page for page in held if page not in self._keys]

    def _append(self, slot: int, page: int) -> None:
        held = self._held[slot]
        self.table[slot, len(held) if held else slice(None)] = page
        held.append(page)
        self._users[page] += 1
        self.changed = True

    def _forget(self, page: int) -> None:
        del self._idle[page], self._pages[self._keys.pop(page)]
        self._free.append(page)
