"""Sampling inside a graph: settings are tensors with a row per request, and the randomness comes from the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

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


def pack(settings: Sequence[Sampling]) -> Tensor:
    """(5, batch) on the host, for `Rows`."""
    rows = [
        (1.0, 1, 1.0, s.repetition_penalty, 0.0)
        if s.greedy
        else (1 / s.temperature, s.top_k, s.top_p, s.repetition_penalty, 1.0)
        for s in settings
    ]
    return torch.tensor(rows, dtype=torch.float32).T.contiguous()


class Rows:
    """A batch's settings and noise on the device. `uniform` is (batch, ...) fp32 in [0, 1)."""

    def __init__(self, packed: Tensor, uniform: Tensor) -> None:
        coldness, top_k, self.top_p, penalty, noisy = packed
        self.coldness, self.penalty = coldness[:, None], penalty[:, None]
        self.top_k, self.has_top_k = top_k.clamp(min=1).int(), top_k > 0
        # Gumbel noise, or none for a greedy row, which so takes the first of tied tokens as argmax does.
        self.noise = uniform.clamp(min=1e-20).log_().neg_().log_().mul_(-noisy[:, None])


class Sampler:
    """With `optional_top_k`, a row may switch top-k off. That costs a second filter for the whole batch."""

    def __init__(self, target: ops.Target, site: str, optional_top_k: bool = False) -> None:
        self._draw = target.choose(ops.SAMPLING, site, torch.float32)
        self._optional_top_k = optional_top_k

    def __call__(self, logits: Tensor, rows: Rows, noise: Tensor) -> Tensor:
        """logits and noise (batch, vocabulary) to (batch,) ids."""
        logits = logits * rows.coldness  # fp32 from here on
        ids = self._draw(logits, rows.top_k, rows.top_p, noise)
        if self._optional_top_k:
            ids = torch.where(rows.has_top_k, ids, self._draw(logits, None, rows.top_p, noise))
        return ids


def penalise(logits: Tensor, factors: Tensor) -> Tensor:
    """The repetition penalty of transformers. `factors` holds the penalty for a token seen before, else 1."""
    return torch.where(logits > 0, logits / factors, logits * factors)
