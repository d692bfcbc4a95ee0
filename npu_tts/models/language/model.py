"""A language model as two steps over fixed buffers: read a chunk of a prompt, and make one token for every row."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.errors import InputError
from npu_tts.graph import Buckets, Graphed, GraphPool
from npu_tts.graph.buckets import PrefillChunk
from npu_tts.layers import sampler
from npu_tts.layers.kv_cache import PagedCache
from npu_tts.layers.linear import Linear
from npu_tts.layers.sampler import Sampler, Sampling
from npu_tts.layers.transformer import Rotary, Stack
from npu_tts.models.checkpoint import Weights
from npu_tts.models.language.checkpoint import EMBEDDINGS, HEAD, LanguageConfig
from npu_tts.models.probe import choose
from npu_tts.ops import Guards, Target
from npu_tts.tracing import stage

STAGE = "language model"
_IDLE = Sampling(temperature=0.0)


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


class Turn(NamedTuple):
    """One row of one step. An idle slot that pads the batch has only its number."""

    slot: int
    position: int = 0
    rule: int = 0  # the row of `allowed` that it chooses within


@functools.lru_cache(1)
def _packed(settings: tuple[Sampling, ...]) -> Tensor:
    """It changes only when a request comes or goes."""
    return sampler.pack(settings)


class Backbone:
    """`allowed` is (rules, choices), and True where a rule lets a choice be made.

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
    ) -> None:
        if config.window and buckets.capacity > config.window:
            raise InputError(
                f"This model's attention slides after {config.window:,} positions, which npu-tts lacks. "
                f"Lower the maximum length, which is rounded up to {buckets.capacity:,}."
            )
        self._buckets, self._choices, self._dtype = buckets, len(head.weight), target.dtype
        self._table = read(EMBEDDINGS).to(target.dtype, copy=True)
        self._stack = Stack(target, config.shape, read, "model.", STAGE)
        self._rotary = Rotary(target, config.shape, buckets.capacity)
        self._head = Linear(target, STAGE, head.weight, bias=head.bias)
        self._feedback = target.put(head.embeddings)
        self._sampler = Sampler(target, STAGE, self._choices, guarded=True)
        self._bans = torch.where(allowed, 0.0, -torch.inf).float().to(target.device)
        self.weight_bytes = {STAGE: self._stack.nbytes + self._head.nbytes}

        self.cache = PagedCache(target, config.shape, buckets.slots, buckets.capacity)
        self.caches = [self.cache]
        self._states = target.zeros(buckets.slots, config.shape.width)  # at each slot's last position
        self._penalties = target.zeros(buckets.slots, self._choices, dtype=torch.float32).fill_(1)
        self._requests: dict[int, tuple[Sampling, np.random.Generator]] = {}

    # On the host

    def embed(self, tokens: Sequence[int] | Tensor) -> Tensor:
        return self._table[torch.as_tensor(tokens)]

    def capture_prefill(self, pool: GraphPool) -> None:
        blank, penalties = self._table[:1], torch.ones(1, self._choices, dtype=torch.float32)
        examples = [self._prefill_inputs(0, chunk, blank, penalties) for chunk in self._buckets.prefill_shapes()]
        self._prefill = Graphed(self._read, examples, pool=pool, name="prefill")

    def start(self, slot: int, prompt: Tensor, seen: Sequence[int], sampling: Sampling, seed: int) -> None:
        """Read a prompt (positions, width) into a slot. `seen` are the choices in it, for the repetition penalty."""
        penalties = torch.ones(1, self._choices, dtype=torch.float32)
        penalties[0, list(seen)] = sampling.repetition_penalty
        for chunk in self._buckets.prefill_chunks(len(prompt)):
            self._prefill(*self._prefill_inputs(slot, chunk, prompt, penalties))
        within = replace(sampling, top_k=min(sampling.top_k, self._choices))
        self._requests[slot] = within, np.random.default_rng(seed % 2**64)

    def _prefill_inputs(self, slot: int, chunk: PrefillChunk, prompt: Tensor, penalties: Tensor) -> tuple[object, ...]:
        x = prompt[chunk.span].to(self._dtype)
        return *chunk.placement(slot), F.pad(x, (0, 0, 0, chunk.size - len(x)))[None], penalties, chunk.length

    def inputs(self, turns: Sequence[Turn]) -> tuple[Tensor, Tensor, Tensor]:
        """For one `step`. It draws each request's next noise."""
        uniform, settings = np.zeros((len(turns), self._sampler.noise_width), np.float32), []
        for turn, noise in zip(turns, uniform, strict=True):
            sampling, generator = self._requests[turn.slot] if turn.position else (_IDLE, None)
            settings.append(sampling)
            if generator and not sampling.greedy:
                generator.random(out=noise, dtype=np.float32)
        return torch.tensor(turns).T, _packed(tuple(settings)), torch.from_numpy(uniform)

    # On the device

    def step(self, control: Tensor, settings: Tensor, uniform: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """Choose and feed back. Returns the choices (batch,), and a checksum (batch, 1) that is finite if all was."""
        slots, positions, rules = control
        with stage(STAGE):
            rows = self._sampler.rows(settings, uniform)
            logits = self._head(self._states.index_select(0, slots))
            guards = Guards(self._penalties.index_select(0, slots), self._bans.index_select(0, rules))
            chosen = choose("token", logits, lambda scores: self._sampler(scores, rows, 0, guards))
            self._penalties.index_copy_(0, slots, guards.factors.scatter_(1, chosen[:, None], rows.penalty))
            states = self._advance(F.embedding(chosen[:, None], self._feedback), slots, positions[:, None], length)
            self._states.index_copy_(0, slots, states[:, 0])
            return chosen, torch.cat([logits, states[:, 0]], 1).sum(1, keepdim=True, dtype=torch.float32)

    frame = step  # with this it is a `FrameModel`, whose frame is one token

    def _read(self, slot: Tensor, positions: Tensor, last: Tensor, x: Tensor, penalties: Tensor, length: int) -> None:
        self._states.index_copy_(0, slot, self._advance(x, slot, positions, length)[0].index_select(0, last))
        self._penalties.index_copy_(0, slot, penalties)

    def _advance(self, x: Tensor, slots: Tensor, positions: Tensor, length: int) -> Tensor:
        return self._stack(x, self._rotary(positions), self.cache.layers, self.cache.view(slots, positions, length))
