"""Sampling inside a graph. The settings are tensors with one row for each request, and the host supplies the noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import Tensor

from npu_tts import ops
from npu_tts.errors import InputError
from npu_tts.ops.sampling import noise_width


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


def pack(settings: Sequence[Sampling]) -> Tensor:
    """(5, batch) on the host, for `Sampler.rows`."""
    rows = [
        (1.0, 1, 1.0, s.repetition_penalty, 0.0)
        if s.greedy
        else (1 / s.temperature, s.top_k, s.top_p, s.repetition_penalty, 1.0)
        for s in settings
    ]
    return torch.tensor(rows, dtype=torch.float32).T.contiguous()


class Rows(NamedTuple):
    """A batch's settings and noise on the device."""

    settings: ops.Settings
    penalty: Tensor  # (batch, 1)
    noise: tuple[Tensor, ...]  # (batch, noise width) for each draw


class Sampler:
    """Samples `draws` ids in each frame. A `guarded` one takes penalties and bans, and allows rows with no top-k."""

    def __init__(self, target: ops.Target, site: str, vocabulary: int, draws: int = 1, guarded: bool = False) -> None:
        self.noise_width = noise_width(vocabulary)  # of one draw
        self._gumbel = target.choose(ops.GUMBEL, site, torch.float32, width=draws * self.noise_width)
        self._next = target.choose(ops.NEXT_TOKEN, site, vocabulary=vocabulary, guarded=guarded)

    def rows(self, packed: Tensor, uniform: Tensor) -> Rows:
        """`uniform` is (batch, draws * noise_width) fp32 in [0, 1)."""
        inverse_temperature, top_k, top_p, penalty, noisy = packed
        noise = self._gumbel(uniform, noisy).split(self.noise_width, 1)
        return Rows(ops.Settings(inverse_temperature, top_k.int(), top_p), penalty[:, None], noise)

    def __call__(self, logits: Tensor, rows: Rows, draw: int = 0, guards: ops.Guards | None = None) -> Tensor:
        """logits (batch, vocabulary) to (batch,) ids."""
        return self._next(logits, rows.settings, rows.noise[draw], guards)
