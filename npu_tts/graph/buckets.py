"""The few sizes that get graphs. Every call is padded up to one of them."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

_SHORTEST = 256
# A prompt is read in chunks of the long size. One that fits the short size, as a sentence does, takes that.
SHORT_PREFILL, LONG_PREFILL = 64, 256


def _ladder(first: int, last: int, factor: int) -> tuple[int, ...]:
    return (first, *_ladder(first * factor, last, factor)) if first < last else (last,)


def _at_least(sizes: tuple[int, ...], needed: int) -> int:
    return next(size for size in sizes if size >= needed)


@dataclass(frozen=True)
class PrefillChunk:
    """The part of a prompt that one prefill call reads."""

    span: slice
    size: int  # with its padding. What padding writes to a KV cache stays masked until it is overwritten
    length: int  # the KV length bucket

    def placement(self, slot: int) -> tuple[Tensor, Tensor, Tensor]:
        """The slot (1,), the positions (1, size), and the index (1,) of the last one that is not padding."""
        start, stop = self.span.start, self.span.stop
        return torch.tensor([slot]), torch.arange(start, start + self.size)[None], torch.tensor([stop - start - 1])


@dataclass(frozen=True)
class Buckets:
    batches: tuple[int, ...]  # rows in a step; the last is the number of slots
    lengths: tuple[int, ...]  # KV positions read; the last is a slot's capacity
    chunks: tuple[int, ...]  # frames between two waits for the device

    @classmethod
    def plan(cls, slots: int, capacity: int, chunk: int, max_graphs: int) -> "Buckets":
        """Doubling sizes, spaced wider until one graph per batch and length fits in `max_graphs`."""
        for factor in (2, 4, 16, max(slots, capacity)):
            batches, lengths = _ladder(1, slots, factor), _ladder(_SHORTEST, capacity, factor)
            if not max_graphs or len(batches) * len(lengths) <= max_graphs:
                break
        return cls(batches, lengths, _ladder(1, chunk, 2))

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
        """One of each shape that `prefill_chunks` can give."""
        longest_first = [PrefillChunk(slice(0, 1), LONG_PREFILL, length) for length in reversed(self.lengths)]
        return [*longest_first, *self.prefill_chunks(1)]

    def chunk_within(self, frames: int) -> int:
        return max(size for size in self.chunks if size <= frames)

    def chunk_covering(self, frames: int) -> int:
        return _at_least(self.chunks, min(frames, self.chunks[-1]))

    def rows(self, active: Collection[int]) -> list[int]:
        """The `active` slots, padded to a batch size with idle ones, so that no two rows write to one place."""
        idle = (slot for slot in range(self.slots) if slot not in active)
        return [*active, *islice(idle, _at_least(self.batches, len(active)) - len(active))]
