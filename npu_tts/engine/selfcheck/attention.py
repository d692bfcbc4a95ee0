"""Checks attention over a paged cache. It must read every visible key of a bucket, and no hidden key.

With thousands of random keys, one key more or less changes the result by less than rounding does. So the last visible
key and the first hidden key are made similar to their query. Each then weighs about as much as all other keys together.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_tts.graph import Graphed, GraphPool
from npu_tts.ops import ATTENTION, CacheView
from npu_tts.ops.compare import TOLERANCE, Trial, try_kernel
from npu_tts.ops.contract import Kernel, Operator

_NOISE_PAGES = 37  # a prime, so that neighbouring slots and layers differ


def paged_shape(operator: Operator, args: Sequence[Any]) -> Hashable:
    """The shapes that distinguish one call of paged attention from another. None for any other call."""
    if operator is ATTENTION and args[3].pages is not None:
        return args[0].shape, args[1].shape, args[3].length
    return None


def fill(halves: Sequence[Tensor], generator: torch.Generator) -> None:
    """Fill the keys and values of a cache with noise. On zeros, reading the wrong keys would give the right result."""
    noise = torch.randn(_NOISE_PAGES, *halves[0].shape[1:], generator=generator).to(halves[0].dtype)
    noise = noise.to(halves[0].device).repeat(2, 1, 1, 1)
    for index, half in enumerate(halves):
        for pages in half.split(_NOISE_PAGES):
            pages.copy_(noise[index % _NOISE_PAGES :][: len(pages)])


def _plant(keys: Tensor, q: Tensor, positions: Tensor, view: CacheView, generator: torch.Generator) -> None:
    """Write the keys that are similar to their queries, for one head of every second group.

    The other heads attend evenly to all keys, so they show a fault at any other position.
    """
    assert view.pages is not None
    (batch, tokens, *_, dim), (_, page, groups, _) = q.shape, keys.shape
    first_heads = q[:, :, 0] if q.dim() == 5 else q[:, :, :: q.shape[2] // groups]  # of each group
    planted = torch.randn(batch, tokens + 1, groups, dim, generator=generator)
    likeness = first_heads[:, :, ::2] * math.log(view.length) / math.sqrt(dim)
    planted[:, :-1, ::2] += likeness
    planted[:, 1:, ::2] += likeness
    places = torch.cat([positions, positions[:, -1:] + 1], 1)
    pages = view.pages.cpu().long().gather(1, places.clamp(max=view.length - 1) // page)
    cells, planted = (pages * page + places % page)[places < view.length], planted[places < view.length]
    keys.flatten(0, 1).index_copy_(0, cells.to(keys.device), planted.to(keys.dtype).to(keys.device))


def _worst_head(got: Tensor, want: Tensor, dim: int) -> float:
    """The error of the worst head of the worst query, in tolerances."""
    ours, theirs = (x.cpu().float().reshape(-1, dim) for x in (got, want))
    return float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max()) / TOLERANCE[got.dtype]


def over_all_keys(
    kernel: Kernel, like: Tensor, keys: Tensor, values: Tensor, view: CacheView, graph: bool
) -> Iterator[Trial]:
    """Try `kernel` at the shape of one of the model's calls. This overwrites that call's layer of the cache.

    Each row in turn sees all keys, all but the last, just over half of them, and as few as possible. With `graph`, the
    call is also captured at its original positions and replayed at these.
    """

    def arguments(q: Tensor, hidden: Tensor) -> tuple[Any, ...]:
        return q, keys, values, CacheView(None, length, hidden, view.pages)

    def replay(q: Tensor, keys: Tensor, values: Tensor, view: CacheView) -> Tensor:
        return graphed(q, view.hidden)

    (batch, tokens, *_, dim), length, generator = like.shape, view.length, torch.Generator().manual_seed(0)
    fill([keys, values], generator)
    if graph:
        graphed = Graphed(lambda *given: kernel(*arguments(*given)), [(like, view.hidden)], pool=GraphPool(like.device))
    where, measure = f"over {length} keys, at the shape {tuple(like.shape)}", partial(_worst_head, dim=dim)
    ends = torch.tensor([length, length - 1, length // 2 + 1, 1]).clamp(min=tokens).unique().flip(0)
    for turn in range(len(ends)):
        positions = ends[(turn + torch.arange(batch)) % len(ends), None] + torch.arange(-tokens, 0)
        q = torch.randn(like.shape, generator=generator)
        _plant(keys, q, positions, view, generator)
        hidden = torch.arange(length) > positions[:, None, :, None]
        args = arguments(q.to(like.dtype).to(like.device), hidden.to(like.device))
        yield try_kernel(ATTENTION, kernel, args, where, replay=replay if graph else None, measure=measure)
