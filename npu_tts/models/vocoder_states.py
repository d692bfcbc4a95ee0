"""Gives each new request's slot its vocoder state: a blank one, or the one after the frames of a clip."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from npu_tts.graph import Buckets, Graphed, GraphPool
from npu_tts.models.stages import ChunkStage, Stream, Vocoder
from npu_tts.tracing import stage

_CONTEXTS_KEPT = 32
_Feed = Iterator[tuple[Tensor, Tensor, Tensor]]


class VocoderStates:
    """A new clip's frames go through the vocoder a few chunks at a time, so the running streams do not wait long."""

    def __init__(
        self, vocoder: Vocoder, chunk_stage: ChunkStage | None, blank: Tensor, pool: GraphPool, buckets: Buckets
    ) -> None:
        self._vocoder, self._chunk_stage, self._dtype, self._buckets = vocoder, chunk_stage, blank.dtype, buckets
        self._silence, self._source, self._in_source = vocoder.state.blank(), vocoder.state.blank(), b""
        self._contexts: LRUCache[bytes, Tensor] = LRUCache(_CONTEXTS_KEPT)
        self._feeds: dict[int, tuple[bytes, _Feed]] = {}  # by the slot that is hearing a new clip
        slot, batches = torch.tensor([0]), [(torch.arange(n),) for n in buckets.join_batches[::-1]]
        self._reset = Graphed(self._reset_step, batches, pool=pool, name="vocoder reset")
        given = [(slot, torch.arange(n)[None], blank.expand(1, n, *blank.shape)) for n in buckets.chunks[::-1]]
        self._vocode = Graphed(vocoder, given, pool=pool, name="vocoder alone")
        self._snapshot = Graphed(vocoder.state.snapshot, [(slot,)], pool=pool, name="vocoder snapshot")

    def _reset_step(self, slots: Tensor) -> None:
        self._vocoder.state.restore(slots, self._source)
        if self._chunk_stage:
            self._chunk_stage.state.clear(slots)

    def prepare(self, streams: dict[int, Stream], replays: int) -> list[int]:
        """Returns the slots whose state is now ready. New clips get at most this many replays."""
        waiting = defaultdict(list)
        for slot, stream in streams.items():
            waiting[stream.context.tobytes()].append(slot)
        ready = []
        for key, slots in waiting.items():
            if key and key not in self._contexts:
                hearing = next((slot for slot, (heard, _) in self._feeds.items() if heard == key), slots[0])
                replays = self._hear(hearing, key, streams[hearing].context, replays)
            if not key or key in self._contexts:
                self._restore(slots, key)
                ready += slots
        return ready

    def forget(self, slot: int) -> None:
        self._feeds.pop(slot, None)

    def audio_of(self, frames: np.ndarray) -> Tensor:
        """Runs the vocoder alone, from a blank state, in a spare slot."""
        feed = self._feed(self._buckets.batch_size, frames)
        return torch.cat([self._vocode.fetch(*inputs).flatten() for inputs in feed])

    @stage("reference encoding")
    def _hear(self, slot: int, key: bytes, context: np.ndarray, replays: int) -> int:
        """Returns how many replays are left."""
        _, feed = self._feeds.setdefault(slot, (key, self._feed(slot, context)))
        for left in range(replays, 0, -1):
            if (inputs := next(feed, None)) is None:
                self._contexts[key] = self._snapshot(torch.tensor([slot]))
                del self._feeds[slot]
                return left
            self._vocode(*inputs)
        return 0

    def _feed(self, slot: int, frames: np.ndarray) -> _Feed:
        """Resets the slot's vocoder, then yields the inputs that take it through `frames`."""
        self._restore([slot], b"")
        given, done = torch.tensor(frames).to(self._dtype), 0
        while done < len(given):
            end = done + self._buckets.chunk_within(len(given) - done)
            yield torch.tensor([slot]), torch.arange(done, end)[None], given[None, done:end]
            done = end

    def _restore(self, slots: list[int], key: bytes) -> None:
        if key != self._in_source:
            self._source.copy_(self._contexts[key] if key else self._silence)
            self._in_source = key
        batches = self._buckets.join_batches
        for start in range(0, len(slots), batches[-1]):
            self._reset(torch.tensor(self._buckets.padded(slots[start : start + batches[-1]], batches)))
