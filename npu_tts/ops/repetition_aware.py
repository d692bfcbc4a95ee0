"""VALL-E 2's repetition-aware sampling: a token that came too often lately is drawn again. Sizes: `vocabulary`.

The first draw is from the tokens that pass both top-k and top-p, each judged on the whole distribution. If that token
is `repeats` times in `recent`, the second draw is from all the others. With a top-k of 1, both take the likeliest.

scores is (batch, vocabulary), after the temperature and any bans. top_k, top_p and each of the two rows of noise are as
in `sampling`, and every row needs a top-k. recent is (batch, window) in fp32.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from npu_tts.ops.contract import TRITON, Call, Draw, Implementation, Launch, Operator, tile
from npu_tts.ops.sampling import draw_kept


def reference(scores: Tensor, top_k: Tensor, top_p: Tensor, noise: Tensor, recent: Tensor, repeats: float) -> Tensor:
    ids = torch.arange(scores.shape[1], dtype=torch.float32, device=scores.device)
    ranked = scores.sort(1, descending=True).values
    chances = ranked.softmax(1)
    beyond = (chances.cumsum(1) - chances >= top_p[:, None]) | (ids >= top_k[:, None])
    lowest = ranked.masked_fill_(beyond, torch.inf).amin(1, keepdim=True)
    first = draw_kept(scores.masked_fill(scores < lowest, -torch.inf), noise[0])
    drawn = first.float()[:, None]
    others = scores.masked_fill(ids == drawn, -torch.inf)
    second = torch.where(top_k == 1, others.argmax(1), draw_kept(others, noise[1]))
    return torch.where((recent == drawn).sum(1, dtype=torch.float32) >= repeats, second, first)


def plan(scores: Tensor, top_k: Tensor, top_p: Tensor, noise: Tensor, recent: Tensor, repeats: float) -> Launch:
    batch, vocabulary = scores.shape
    ids = scores.new_empty(batch, dtype=torch.long)
    args = *(each.contiguous() for each in (scores, top_k, top_p, noise, recent)), ids, recent.shape[1], float(repeats)
    sizes = {"VOCABULARY": vocabulary, "TILE": max(512, tile(vocabulary))}
    return Launch("sampling.repetition_aware", batch, args, sizes, ids)


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    """Twice is too often. The likeliest token has come that often in the first two rows of each three."""
    scores = (3 * draw(6, c.vocabulary).float()).masked_fill(draw(6, c.vocabulary) > 1, -torch.inf)
    times = torch.tensor([[2], [3], [1]]).repeat(2, 1)
    recent = torch.where(torch.arange(10) < times, scores.argmax(1, keepdim=True), -1).float()
    top_k, top_p = torch.tensor([1, 25, 25, 3, 5, 50], dtype=torch.int32), torch.tensor([1, 0.01, 0.4, 1, 0.3, 0.8])
    noise = torch.tensor([[0, 0.9, 0.97, 0.9, 0.02, 0.6], [0, 0.6, 0.3, 0.1, 0.8, 0.4]])
    yield scores, top_k, top_p.float(), noise.float(), recent, 2.0


_LIMITS = {"a vocabulary of at most 8192": lambda c: c.vocabulary <= 8192}
REPETITION_AWARE = Operator(
    "repetition_aware", reference, (Implementation("triton", plan, TRITON, _LIMITS),), examples=examples
)
