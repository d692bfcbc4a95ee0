"""The sizes that get graphs. Every call is padded up to one of them."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

_SHORTEST = 256
# A short prompt, such as one sentence, is read in one short chunk. Any other is read in long chunks.
SHORT_PREFILL, LONG_PREFILL = 64, 256


def _geometric_sizes(first: int, last: int, factor: int) -> tuple[int, ...]:
    return (first, *_geometric_sizes(first * factor, last, factor)) if first < last else (last,)


def _at_least(sizes: tuple[int, ...], needed: int) -> int:
    return next(size for size in sizes if size >= needed)


@dataclass(frozen=True)
class PrefillChunk:
    """The part of a prompt that one prefill call reads."""

    span: slice
    size: int  # with padding. The padding's KV entries stay masked until they are overwritten
    length: int  # the KV length bucket

    def placement(self, slot: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the slot (1,), the positions (1, size), and the index (1,) of the last position before the padding."""
        start, stop = self.span.start, self.span.stop
        return torch.tensor([slot]), torch.arange(start, start + self.size)[None], torch.tensor([stop - start - 1])


@dataclass(frozen=True)
class Buckets:
    batches: tuple[int, ...]  # rows in a step; the last is the number of slots
    lengths: tuple[int, ...]  # KV positions read; the last is a slot's capacity
    chunks: tuple[int, ...]  # frames between two waits for the device

    @classmethod
    def plan(cls, slots: int, capacity: int, chunk: int, max_graphs: int) -> "Buckets":
        """Sizes double. If a graph for each batch and length would exceed `max_graphs`, they grow faster."""
        for factor in (2, 4, 16, max(slots, capacity)):
            batches, lengths = _geometric_sizes(1, slots, factor), _geometric_sizes(_SHORTEST, capacity, factor)
            if not max_graphs or len(batches) * len(lengths) <= max_graphs:
                break
        return cls(batches, lengths, _geometric_sizes(1, chunk, 2))

    @property
    def slots(self) -> int:
        return self.batches[-1]

    @property
    def capacity(self) -> int:
        return self.lengths[-1]

    def length(self, positions: int) -> int:
        return _at_least(self.lengths, positions)

    def prefill_chunks(self, positions: int) -> list[PrefillChunk]:
        size = SHORT_PREFILL if positions <= SHORT_PREFILL else LONG_PREFILL
        spans = (slice(start, min(start + size, positions)) for start in range(0, positions, size))
        return [PrefillChunk(span, size, self.length(span.stop)) for span in spans]

    def prefill_shapes(self) -> list[PrefillChunk]:
        """Return one example of each shape that `prefill_chunks` can give."""
        longest_first = [PrefillChunk(slice(0, 1), LONG_PREFILL, length) for length in reversed(self.lengths)]
        return [*longest_first, *self.prefill_chunks(1)]

    def chunk_within(self, frames: int) -> int:
        return max(size for size in self.chunks if size <= frames)

    def chunk_covering(self, frames: int) -> int:
        return _at_least(self.chunks, min(frames, self.chunks[-1]))

    def rows(self, active: Collection[int]) -> list[int]:
        """Pad the `active` slots to a batch size with idle slots, so that no two rows write to the same place."""
        idle = (slot for slot in range(self.slots) if slot not in active)
        return [*active, *islice(idle, _at_least(self.batches, len(active)) - len(active))]
