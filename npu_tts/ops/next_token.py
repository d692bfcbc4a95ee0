"""Turns logits into ids: repetition penalty, bans, temperature, then `sampling`. Sizes: `vocabulary`, `guarded`.

logits is (batch, vocabulary) in the model's dtype. factors and bans are fp32 tensors of that shape. noise is as in
`sampling`. Only a `guarded` call has factors and bans, and may switch top-k off for a row.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_tts.ops import sampling
from npu_tts.ops.contract import TRITON, Call, Draw, Implementation, Kernel, Launch, Operator, tile

_GROUP = 64  # the kernel first draws a group of this many ids, and then one id of that group


class Settings(NamedTuple):
    """Each is (batch,)."""

    inverse_temperature: Tensor  # 1 / temperature
    top_k: Tensor  # int32; below 1 is off
    top_p: Tensor


class Guards(NamedTuple):
    factors: Tensor  # the penalty for a token seen before, else 1
    bans: Tensor  # minus infinity for a token that may not come, else 0


def penalise(logits: Tensor, factors: Tensor) -> Tensor:
    """The repetition penalty of transformers."""
    return torch.where(logits > 0, logits / factors, logits * factors)


def _in_steps(draw: Kernel, logits: Tensor, settings: Settings, noise: Tensor, guards: Guards | None) -> Tensor:
    inverse_temperature, top_k, top_p = settings
    if guards is None:
        return draw(logits * inverse_temperature[:, None], top_k, top_p, noise)  # fp32 from here on
    scores = (penalise(logits.float(), guards.factors) + guards.bans) * inverse_temperature[:, None]
    if top_k.is_cpu and min(top_k.tolist()) > 0:  # on the CPU, reading the settings costs nothing
        return draw(scores, top_k, top_p, noise)
    # The vendor's filter cannot switch top-k off for one row, so the batch is sampled both with and without it.
    return torch.where(top_k > 0, draw(scores, top_k.clamp(min=1), top_p, noise), draw(scores, None, top_p, noise))


def parts(choose: Callable[..., Kernel], c: Call) -> Kernel:
    return functools.partial(_in_steps, choose(sampling.SAMPLING, torch.float32))


def plan(logits: Tensor, settings: Settings, noise: Tensor, guards: Guards | None) -> Launch:
    batch, vocabulary = logits.shape
    ids = logits.new_empty(batch, dtype=torch.long)
    guarding = [guard.contiguous() for guard in guards] if guards else (None, None)
    args = logits.contiguous(), *(each.contiguous() for each in (*settings, noise)), *guarding, ids
    return Launch(
        "sampling.next_token",
        batch,
        args,
        {"VOCABULARY": vocabulary, "TILE": max(2 * _GROUP, tile(vocabulary)), "GROUP": _GROUP},
        ids,
    )


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    shape = 4, c.vocabulary
    top_k = torch.tensor([1, 3, 5, 0 if c.guarded else 50], dtype=torch.int32)
    settings = Settings(torch.tensor([1.0, 1.1, 2.0, 1.5]).float(), top_k, torch.tensor([1.0, 1.0, 0.7, 0.3]).float())
    guards = Guards(1 + (draw(*shape) > 0).float(), torch.where(draw(*shape) > 1, -torch.inf, 0.0).float())
    yield 2 * draw(*shape), settings, torch.tensor(sampling.EXAMPLE_NOISE).float(), guards if c.guarded else None


_LIMITS = {"a vocabulary of at most 4096": lambda c: c.vocabulary <= 4096}
NEXT_TOKEN = Operator(
    "next_token",
    functools.partial(_in_steps, sampling.reference),
    (Implementation("triton", plan, TRITON, _LIMITS),),
    parts,
    examples,
)
