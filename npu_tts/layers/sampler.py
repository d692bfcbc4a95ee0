"""Sampling inside a graph. The settings are tensors with one row for each request, and the host supplies the noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_tts import ops
from npu_tts.errors import InputError


@dataclass(frozen=True)
class Sampling:
    """One request's settings. A temperature of 0 is greedy; a top_k of 0 or -1 switches top-k off."""

    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, Real) or not math.isfinite(value):
                raise InputError(f"{name} must be a finite number, not {value!r}.")
        if not (self.greedy or 1e-3 <= self.temperature <= 100):
            raise InputError(f"temperature must be 0 (greedy) or from 0.001 to 100, not {self.temperature}.")
        if not isinstance(self.top_k, Integral) or not -1 <= self.top_k <= ops.MAX_TOP_K:
            raise InputError(f"top_k must be a whole number from 1 to {ops.MAX_TOP_K}, or 0 for off, not {self.top_k}.")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if not 0.01 <= self.repetition_penalty <= 100:
            raise InputError(f"repetition_penalty must be from 0.01 to 100, not {self.repetition_penalty}.")

    @property
    def greedy(self) -> bool:
        return self.temperature == 0


class Draws:
    """A request's settings and noise for one sampler. Each sampled id takes one number from `noise`."""

    def __init__(self, settings: Sampling, noise: np.random.Generator | None = None) -> None:
        temperature, top_k, top_p, penalty = vars(settings).values()
        self.packed = (1.0, 1, 1.0, penalty) if settings.greedy else (1 / temperature, top_k, top_p, penalty)
        self.noise = None if settings.greedy else noise


IDLE = Draws(Sampling(temperature=0.0))  # for a row that only pads a batch


def pack(rows: Sequence[Draws], draws: int = 1) -> Tensor:
    """The host's input to `Sampler.rows` for one frame: (4 + draws, batch). It uses up each row's next noise."""
    packed = np.zeros((len(rows), 4 + draws), np.float32)
    packed[:, :4] = [row.packed for row in rows]
    for row, noise in zip(rows, packed[:, 4:], strict=True):
        if row.noise:
            row.noise.random(out=noise, dtype=np.float32)
    return torch.from_numpy(packed.T.copy())


class Rows(NamedTuple):
    """A batch's settings and noise on the device."""

    settings: ops.Settings
    penalty: Tensor  # (batch, 1)
    noise: Tensor  # (draws, batch)


class Penalties:
    """Each slot's repetition penalty for each token: 1 until the token has been seen."""

    def __init__(self, target: ops.Target, slots: int, vocabulary: int) -> None:
        self._factors, self._store = target.zeros(slots, vocabulary, dtype=torch.float32).fill_(1), target.store

    def reset(self, slots: Tensor, factors: Tensor | None = None) -> None:
        self._store(torch.ones_like(self._factors[: len(slots)]) if factors is None else factors, self._factors, slots)

    def of(self, slots: Tensor) -> Tensor:
        return self._factors.index_select(0, slots)

    def note(self, slots: Tensor, tokens: Tensor, penalty: Tensor) -> None:
        """tokens is (batch,), and penalty is (batch, 1)."""
        self._store(penalty, self._factors.view(-1, 1), torch.add(tokens, slots, alpha=self._factors.shape[1]))


class Sampler:
    """Samples ids. A `guarded` one takes penalties and bans, and allows rows with no top-k."""

    def __init__(self, target: ops.Target, site: str, vocabulary: int, guarded: bool = False) -> None:
        self._next = target.choose(ops.NEXT_TOKEN, site, vocabulary=vocabulary, guarded=guarded)

    def rows(self, packed: Tensor) -> Rows:
        inverse_temperature, top_k, top_p, penalty = packed[:4]
        return Rows(ops.Settings(inverse_temperature, top_k.int(), top_p), penalty[:, None], packed[4:])

    def __call__(self, logits: Tensor, rows: Rows, draw: int = 0, guards: ops.Guards | None = None) -> Tensor:
        """logits (batch, vocabulary) to (batch,) ids."""
        return self._next(logits, rows.settings, rows.noise[draw], guards)
