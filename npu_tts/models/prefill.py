"""Reads prompts into the KV cache: a chunk at a time, and the chunks of several prompts in one replay."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_tts.graph import Buckets, GraphPool
from npu_tts.graph.buckets import PrefillShape
from npu_tts.models.probe import Probed
from npu_tts.models.stages import PromptChunk, Stream


class PrefillRunner:
    """`read` is the model's `prefill`, and `inputs` gives its own host tensors for some chunks of one size."""

    def __init__(
        self,
        read: Callable[..., None],
        inputs: Callable[[list[PromptChunk], int], tuple[Tensor, ...]],
        pool: GraphPool,
        buckets: Buckets,
    ) -> None:
        self._own_inputs, self._buckets = inputs, buckets
        examples = [
            self._inputs([PromptChunk(slot) for slot in range(batch)], shape)
            for shape in buckets.prefill_shapes()
            for batch in reversed(buckets.prefill_batches(shape))
        ]
        self._read = Probed(read, examples, pool=pool, name="prefill")
        self.is_probed = self._read.is_probed

    def next_batch(self, streams: dict[int, Stream]) -> tuple[list[PromptChunk], PrefillShape]:
        """The prompt with the least left goes first, so that a long one delays no short one."""
        order = sorted(streams.items(), key=lambda item: item[1].unread)
        shapes = [self._buckets.prefill_shape(stream.read, stream.prompt.length) for _, stream in order]
        chunks = [
            PromptChunk(slot, stream, slice(stream.read, min(stream.read + shape.size, stream.prompt.length)))
            for (slot, stream), shape in zip(order, shapes, strict=True)
            if shape == shapes[0]
        ]
        return chunks[: self._buckets.prefill_batches(shapes[0])[-1]], shapes[0]

    def run(self, chunks: list[PromptChunk], shape: PrefillShape) -> None:
        slots = self._buckets.padded([chunk.slot for chunk in chunks], self._buckets.prefill_batches(shape))
        inputs = self._inputs([*chunks, *map(PromptChunk, slots[len(chunks) :])], shape)
        streams = [chunk.stream for chunk in chunks if chunk.stream]
        self._read.run_for([each.prompt for each in streams], *inputs, positions=[chunk.size for chunk in chunks])
        for chunk, stream in zip(chunks, streams, strict=True):
            stream.read = chunk.span.stop

    def _inputs(self, chunks: list[PromptChunk], shape: PrefillShape) -> tuple[Any, ...]:
        return (
            torch.tensor([chunk.slot for chunk in chunks]),
            torch.tensor([[chunk.span.start] for chunk in chunks]) + torch.arange(shape.size),
            torch.tensor([row * shape.size + max(0, chunk.size - 1) for row, chunk in enumerate(chunks)]),
            *self._own_inputs(chunks, shape.size),
            shape.length,
        )
