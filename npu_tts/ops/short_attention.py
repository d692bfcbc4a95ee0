"""`split_qkv` and attention in one kernel, for sequences so short that the keys of a head fit in on-chip memory.

Sizes: those of `split_qkv`, and `positions`, the largest number of positions that a query attends to.

With a cache, attention is causal, row i uses page i, and the new tokens are the last ones within the view's length.
With no cache, each token sees its whole row. It returns (batch, tokens, heads * dim).
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from npu_tts.ops import attention, kv_write, split_qkv
from npu_tts.ops.attention import CacheView
from npu_tts.ops.contract import REDUCED, TRITON, Call, Draw, Implementation, Kernel, Launch, Operator, tile
from npu_tts.ops.split_qkv import Heads, Pair

MAX_POSITIONS = 16


def _joined(split: Kernel, attend_one: Kernel, attend_many: Kernel, write: Kernel | None = None) -> Kernel:
    """`write` stores the new keys and values, if `split` does not."""

    def attend(qkv: Tensor, heads: Heads, rotation: Pair | None, cache: Pair | None, view: CacheView) -> Tensor:
        if write and cache:
            (q, k, v), (keys, values) = split(qkv, heads, rotation, None, None), cache
            write(k.flatten(0, 1), v.flatten(0, 1), keys, values, view)
        else:
            q, keys, values = split(qkv, heads, rotation, cache, view.cells)
        q = q.unflatten(2, (-1, heads.kv)) if heads.interleaved else q
        return (attend_one if qkv.shape[1] == 1 else attend_many)(q, keys, values, view)

    return attend


def parts(choose: Callable[..., Kernel], c: Call, paged: bool = False) -> Kernel:
    """The same operator in two steps. This works for any length, and for a `paged` cache too."""
    heads = {"heads": c.heads, "kv_heads": c.kv_heads, "head_dim": c.head_dim}
    # A norm gives k new memory, which v does not follow.
    write = kv_write.in_one_scatter(choose) if c.hardware in REDUCED and c.cached and not c.normed else None
    split = choose(split_qkv.SPLIT_QKV, normed=c.normed, cached=c.cached and not write, **heads)
    heads |= {"paged": paged, "interleaved": getattr(c, "interleaved", False)}
    many = choose(attention.ATTENTION, detail=" (several tokens)", tokens=2, **heads)
    return _joined(split, choose(attention.ATTENTION, tokens=1, **heads) if c.cached else many, many, write)


def plan(qkv: Tensor, heads: Heads, rotation: Pair | None, cache: Pair | None, view: CacheView) -> Launch:
    batch, tokens, _ = qkv.shape
    start, capacity = view.length - tokens, cache[0].shape[1] if cache else 0
    out = qkv.new_empty(batch, tokens, heads.q * heads.dim)
    args, sizes = split_qkv.head_arguments(qkv, heads, rotation)
    sizes |= {"TOKENS": tokens, "CAPACITY": capacity, "NEW_TILE": tile(tokens), "PAST_TILE": start and tile(capacity)}
    rest = *(cache or (None, None)), out, start, heads.eps, heads.dim**-0.5
    return Launch("heads.short_attention", batch * heads.q, (*args, *rest), sizes, out)


def scratch_view(rows: int, capacity: int, start: int, tokens: int) -> CacheView:
    """A host view for `tokens` new positions from `start` on, in a cache that has one page for each row."""
    positions = torch.arange(start, start + tokens).expand(rows, -1)
    cells = positions + capacity * torch.arange(rows)[:, None]
    hidden = torch.arange(capacity) > positions[:, None, :, None]
    return CacheView(cells.flatten(), start + tokens, hidden if tokens > 1 else None, None)


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    for start, tokens in ((0, 2), (c.positions - 2, 1)) if c.cached else ((0, c.positions),):
        cache = tuple(draw(2, c.positions, c.kv_heads, c.head_dim) for _ in "kv") if c.cached else None
        view = scratch_view(2, c.positions, start, tokens) if c.cached else CacheView(None, tokens, None, None)
        for head in split_qkv.head_examples(c, draw, 2, tokens):
            yield *head, cache, view


_LIMITS = {**split_qkv.HEAD_LIMITS, f"at most {MAX_POSITIONS} positions": lambda c: c.positions <= MAX_POSITIONS}
SHORT_ATTENTION = Operator(
    "short_attention",
    _joined(split_qkv.reference, attention.reference, attention.reference),
    (Implementation("triton", plan, TRITON, _LIMITS),),
    parts,
    examples,
    writes=(3,),
)
