"""A language model as two steps over fixed buffers: read chunks of prompts, and make one token for every row."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.errors import InputError
from npu_tts.graph import Buckets
from npu_tts.layers.kv_cache import PagedCache
from npu_tts.layers.linear import Linear
from npu_tts.layers.sampler import IDLE, Draws, Sampling, pack
from npu_tts.layers.slot_samplers import PenaltySampler, SlotSampler
from npu_tts.layers.transformer import Rotary, Stack
from npu_tts.models.checkpoint import Weights
from npu_tts.models.language.checkpoint import EMBEDDINGS, HEAD, LanguageConfig
from npu_tts.models.probe import choose
from npu_tts.models.stages import PromptChunk, Row, Stream
from npu_tts.ops import Target
from npu_tts.tracing import stage

STAGE = "language model"


class Head(NamedTuple):
    """What the model chooses among, a row for each choice. A speech model needs few of its text model's tokens."""

    weight: Tensor  # (choices, width): scores a choice
    embeddings: Tensor  # (choices, width): feeds it back
    bias: Tensor | None = None

    @classmethod
    def of(cls, config: LanguageConfig, read: Weights, tokens: Tensor | None = None) -> "Head":
        """The checkpoint's own, cut down to `tokens`."""
        rows = slice(None) if tokens is None else tokens
        embeddings = read(EMBEDDINGS)[rows]
        shared = config.tied and not read.changes.keys() & {EMBEDDINGS, HEAD}
        return cls(embeddings if shared else read(HEAD)[rows], embeddings)


class Reading(NamedTuple):
    """What the backbone keeps on the host for one request. Put it in the stream's `notes`."""

    embeddings: Tensor  # of the prompt: (positions, width)
    seen: Sequence[int]  # the choices in the prompt, for the repetition penalty
    penalty: float
    draws: Draws


class Backbone:
    """`allowed` is (rules, choices), and True where a rule lets a choice be made. `sampler` is a `PenaltySampler` by
    default.

    A prompt reaches the device as embeddings, so the checkpoint's table stays on the host.
    """

    blank_frame, status_width = torch.tensor(0), 1

    def __init__(
        self,
        target: Target,
        config: LanguageConfig,
        read: Callable[[str], Tensor],
        buckets: Buckets,
        head: Head,
        allowed: Tensor,
        sampler: SlotSampler | None = None,
    ) -> None:
        if config.window and buckets.capacity > config.window:
            raise InputError(
                f"This model's attention slides after {config.window:,} positions, which npu-tts lacks. "
                f"Lower the maximum length, which is rounded up to {buckets.capacity:,}."
            )
        self._choices, self._dtype = len(head.weight), target.dtype
        self._table = read(EMBEDDINGS).to(target.dtype, copy=True)
        self._stack = Stack(target, config.shape, read, "model.", STAGE)
        self._rotary = Rotary(target, config.shape, buckets.capacity)
        self._head = Linear(target, STAGE, head.weight, bias=head.bias)
        self._feedback = target.put(head.embeddings)
        self._sampler = sampler or PenaltySampler(target, STAGE, self._choices, buckets.slots)
        self._bans = torch.where(allowed, 0.0, -torch.inf).float().to(target.device)
        self.weight_bytes = {STAGE: self._stack.nbytes + self._head.nbytes}

        self.cache, self._store = PagedCache(target, config.shape, buckets), target.store
        self.caches = [self.cache]
        self._states = target.zeros(buckets.slots, config.shape.width)  # at each slot's last position

    # On the host

    def embed(self, tokens: Sequence[int] | Tensor) -> Tensor:
        return self._table[torch.as_tensor(tokens)]

    def start(self, prompt: Tensor, seen: Sequence[int], sampling: Sampling, seed: int) -> Reading:
        """prompt is (positions, width)."""
        within = replace(sampling, top_k=min(sampling.top_k, self._choices))
        draws = Draws(within, np.random.default_rng(seed % 2**64))
        return Reading(prompt.to(self._dtype), seen, sampling.repetition_penalty, draws)

    def prompt_bytes(self, stream: Stream, span: slice) -> bytes:
        return stream.notes.embeddings[span].contiguous().view(torch.uint8).numpy().tobytes()

    def prefill_inputs(self, chunks: list[PromptChunk], size: int) -> tuple[Tensor, Tensor]:
        x = self._table.new_zeros(len(chunks), size, self._table.shape[1])
        memories = self._sampler.memory((), 1).repeat(len(chunks), 1)
        for row, chunk in enumerate(chunks):
            if chunk.stream:
                reading = chunk.stream.notes
                x[row, : chunk.size] = reading.embeddings[chunk.span]
                memories[row] = self._sampler.memory(reading.seen, reading.penalty)
        return x, memories

    def inputs(self, rows: list[Row], rules: Sequence[int]) -> tuple[Tensor, Tensor]:
        """For one `step`. Each row chooses within its rule, which is a row of `allowed`."""
        draws = [row.stream.notes.draws if row.stream else IDLE for row in rows]
        control = np.array([[row.slot for row in rows], [row.position for row in rows], rules], np.int64)
        return torch.from_numpy(control), pack(draws, self._sampler.draws)

    # On the device

    def step(self, control: Tensor, sampling: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Choose and feed back. Returns the choices (batch,), and a checksum (batch, 1) that is finite if all was."""
        slots, positions, rules = control
        with stage(STAGE):
            logits = self._head(self._states.index_select(0, slots))
            bans = self._bans.index_select(0, rules)
            chosen = self._sampler(slots, bans, sampling, partial(choose, "token", logits))
            states = self._advance(F.embedding(chosen[:, None], self._feedback), slots, positions[:, None], length)
            self._store(states[:, 0], self._states, slots)
            return chosen, torch.cat([logits, states[:, 0]], 1).sum(1, keepdim=True, dtype=torch.float32)

    frame = step  # with this it is a `FrameModel`, whose frame is one token

    def prefill(self, slots: Tensor, positions: Tensor, last: Tensor, x: Tensor, memories: Tensor, length: int) -> None:
        states = self._advance(x, slots, positions, length)
        self._store(states.flatten(0, 1).index_select(0, last), self._states, slots)
        self._sampler.reset(slots, memories)

    def _advance(self, x: Tensor, slots: Tensor, positions: Tensor, length: int) -> Tensor:
        return self._stack(x, self._rotary(positions), self.cache.layers, self.cache.view(slots, positions, length))
