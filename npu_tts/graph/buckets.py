"""The sizes that get graphs. Every call is padded up to one of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from npu_tts.ops import PAGE

# A prompt is read a page at a time. One that fits in a short chunk, as a sentence does, takes only that.
SHORT_PREFILL, LONG_PREFILL = 48, PAGE
_SHORT_BATCHES, _LONG_BATCHES = (1, 2, 4, 8, 16, 32), (1, 4, 16)
MAX_PREFILL_ROWS = _SHORT_BATCHES[-1]
# The most KV positions that one replay reads. That takes about as long as a second replay would.
_POSITIONS_READ, _PREFILL_POSITIONS_READ = 1 << 17, 1 << 13
_DOUBLING = 32  # up to this batch size a padding row is nearly free, and reading too many KV positions is too


def _geometric_sizes(first: int, last: int, factor: int) -> tuple[int, ...]:
    return (first, *_geometric_sizes(first * factor, last, factor)) if first < last else (last,)


def _batch_sizes(last: int) -> tuple[int, ...]:
    """1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224, 256, 320 and so on."""
    sizes = [1]
    while (size := sizes[-1]) < last:
        octave = 1 << (size.bit_length() - 1)
        sizes.append(min(last, size + (size if size < _DOUBLING else octave // (2 if size < 128 else 4))))
    return tuple(sizes)


def at_least(sizes: Sequence[int], needed: int) -> int:
    return next(size for size in sizes if size >= needed)


class PrefillShape(NamedTuple):
    size: int  # positions in each row, with padding. The padding's KV entries stay masked until they are overwritten
    length: int  # the KV length bucket


@dataclass(frozen=True)
class Buckets:
    batches: tuple[int, ...]  # rows in a step; the last is the number of requests that run at once
    lengths: tuple[int, ...]  # KV positions read; the last is the most that a request may have
    chunks: tuple[int, ...]  # frames between two waits for the device
    pages: int  # of the KV cache, which all requests share

    @classmethod
    def plan(cls, batch: int, capacity: int, chunk: int, max_graphs: int, positions: int | None = None) -> "Buckets":
        """If the graphs would exceed `max_graphs`, the sizes grow faster.

        `positions` bounds the KV cache. But it always holds one longest request, and two pages for each of a batch.
        """
        most, chunks = batch * capacity // PAGE, _geometric_sizes(1, chunk, 2)
        pages = most if positions is None else min(most, max(positions // PAGE, capacity // PAGE, 2 * batch))
        shortest = PAGE if batch > _DOUBLING else 2 * PAGE
        plans = [cls(_batch_sizes(batch), _geometric_sizes(shortest, capacity, 2), chunks, pages)]
        for factor in (2, 4, 16, max(batch, capacity)):
            batches, lengths = _geometric_sizes(1, batch, factor), _geometric_sizes(2 * PAGE, capacity, factor)
            plans.append(cls(batches, lengths, chunks, pages))
        return next((plan for plan in plans if not max_graphs or plan._graphs <= max_graphs), plans[-1])

    @property
    def _graphs(self) -> int:
        """About how many a model needs: for its frame, its prefill, and its vocoder with what goes with it."""
        prefills = sum(len(self.prefill_batches(shape)) for shape in self.prefill_shapes())
        return len(self.frame_shapes()) + prefills + (len(self.batches) + 3) * len(self.chunks)

    @property
    def batch_size(self) -> int:
        return self.batches[-1]

    @cached_property
    def slots(self) -> int:
        """How many rows of state a model keeps: one for each request, and then the spare ones that pad a batch."""
        families = self.batches, self.join_batches, *map(self.prefill_batches, self.prefill_shapes())
        return self.batch_size + max([1, *(high - low - 1 for sizes in families for low, high in pairwise(sizes))])

    @property
    def capacity(self) -> int:
        return self.lengths[-1]

    @property
    def join_batches(self) -> tuple[int, ...]:
        """For what runs once for each request that joins."""
        return _geometric_sizes(1, min(self.batch_size, _DOUBLING), 4)

    def length(self, positions: int) -> int:
        return at_least(self.lengths, positions)

    def _within(self, batches: Sequence[int], length: int) -> tuple[int, ...]:
        """CANN's attention wants the cache to have as many pages as all its rows read."""
        most = self.batch_size
        if length > self.lengths[0]:
            most = min(most, min(self.pages * PAGE, _POSITIONS_READ) // length)
        return tuple(batch for batch in batches if batch <= max(1, most))

    def frame_shapes(self) -> list[tuple[int, int]]:
        """Each batch size and KV length of a token loop, the largest batch first."""
        return sorted((n, length) for length in self.lengths for n in self._within(self.batches, length))[::-1]

    def widest(self, length: int) -> int:
        """The largest batch that may read this KV length bucket."""
        return self._within(self.batches, length)[-1]

    def prefill_shape(self, start: int, stop: int) -> PrefillShape:
        """For the next chunk of a prompt of `stop` positions, of which those before `start` have been read."""
        size = SHORT_PREFILL if stop <= SHORT_PREFILL else LONG_PREFILL
        return PrefillShape(size, self.length(start + size))

    def prefill_shapes(self) -> list[PrefillShape]:
        """All that `prefill_shape` can give, the largest first."""
        return [*(PrefillShape(LONG_PREFILL, length) for length in self.lengths[::-1]), self.prefill_shape(0, 1)]

    def prefill_batches(self, shape: PrefillShape) -> tuple[int, ...]:
        """Many long prompts at once are rare, and each of their shapes would lengthen the first start."""
        if shape.size != LONG_PREFILL:
            return self._within(_SHORT_BATCHES, shape.length)
        most = max(1, min(self.batch_size // 2, _PREFILL_POSITIONS_READ // shape.length))
        return self._within([batch for batch in _LONG_BATCHES if batch <= most], shape.length)

    def chunk_within(self, frames: float) -> int:
        return max((size for size in self.chunks if size <= frames), default=1)

    def chunk_covering(self, frames: float) -> int:
        return next((size for size in self.chunks if size >= frames), self.chunks[-1])

    def padded(self, slots: Sequence[int], batches: Sequence[int] = ()) -> list[int]:
        """Pad `slots` to one of the batch sizes with spare slots, so that no two rows write to the same place."""
        padding = at_least(batches or self.batches, len(slots)) - len(slots)
        return [*slots, *range(self.batch_size, self.batch_size + padding)]

    def groups(self, positions: dict[int, int], replay_cost: float) -> list[list[int]]:
        """Split slots into the batches that read the least, given the KV positions that each slot needs.

        A batch reads the bucket of its longest row for all its rows. One more batch costs as much as reading
        `replay_cost` positions. So a long request gets its own replay as soon as that is cheaper for the others.
        """
        by_length: dict[int, list[int]] = {}
        for slot in sorted(positions, key=lambda slot: self.length(positions[slot])):
            by_length.setdefault(self.length(positions[slot]), []).append(slot)
        lengths, members = [*by_length], [*by_length.values()]
        best: list[tuple[float, list[list[int]]]] = [(0, [])]  # for the first 0, 1, 2... lengths
        for last, length in enumerate(lengths):
            choices, most = [], self.widest(length)
            for first, (cost, earlier) in enumerate(best):
                slots = [slot for each in members[first : last + 1] for slot in each]
                batches = [slots[start : start + most] for start in range(0, len(slots), most)]
                cost += sum(replay_cost + at_least(self.batches, len(batch)) * length for batch in batches)
                choices.append((cost, earlier + batches))
            best.append(min(choices, key=lambda choice: choice[0]))
        return best[-1][1]
