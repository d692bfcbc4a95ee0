"""The steps between the merged QKV projection and attention: the split, q/k norm, RoPE and the KV-cache write.

Sizes: `heads`, `kv_heads`, `head_dim`, `normed`, `cached`.

qkv is (batch, tokens, all heads * dim). It returns q, which is (batch, tokens, heads, dim), and the keys and values to
attend to. Those are the cache after the write at `cells`. With no cache, they are the new keys and values.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_tts.ops import kv_write, rms_norm, rope
from npu_tts.ops.attention import COMMON_HEADS
from npu_tts.ops.contract import NOT_ASCEND, TRITON, Call, Draw, Implementation, Kernel, Launch, Operator, tile

Pair = tuple[Tensor, Tensor]
Split = tuple[Tensor, Tensor, Tensor]


class Heads(NamedTuple):
    """One layer's heads."""

    q: int
    kv: int
    dim: int
    eps: float
    gains: Tensor | None  # (q + kv, dim): q's norm gain for each q head, then k's; None if they have no norm
    interleaved: bool = False  # the q heads are in the order that `attention` gives this name


def _views(qkv: Tensor, heads: Heads) -> list[Tensor]:
    return qkv.unflatten(2, (-1, heads.dim)).split([heads.q, heads.kv, heads.kv], 2)


def _gathering() -> Callable[[Tensor, Heads], list[Tensor]]:
    """Return a function that splits qkv into contiguous tensors.

    With several tokens the slices are strided, so each fused kernel would copy its input. One gather replaces those
    three copies. It puts all q heads first, then all k heads, then all v heads.
    """
    orders: dict[int, Tensor] = {}

    def split(qkv: Tensor, heads: Heads) -> list[Tensor]:
        count, sizes = qkv.shape[0] * qkv.shape[1], [heads.q, heads.kv, heads.kv]
        rows = qkv.view(-1, heads.dim)
        if count > 1:
            if count not in orders:
                parts = torch.arange(len(rows)).view(count, -1).split(sizes, 1)
                orders[count] = torch.cat([part.flatten() for part in parts]).to(qkv.device)
            rows = rows.index_select(0, orders[count])
        return [part.view(*qkv.shape[:2], -1, heads.dim) for part in rows.split([count * n for n in sizes])]

    return split


def _kept(write: Kernel, q: Tensor, k: Tensor, v: Tensor, cache: Pair | None, cells: Tensor | None) -> Split:
    if cache is None:
        return q, k, v
    write(k.flatten(0, 1), v.flatten(0, 1), *cache, cells)
    return q, *cache


def _in_steps(
    steps: tuple[Kernel, ...],
    qkv: Tensor,
    heads: Heads,
    rotation: Pair | None,
    cache: Pair | None,
    cells: Tensor | None,
) -> Split:
    split, norm, rotate, write = steps
    q, k, v = split(qkv, heads)
    if heads.gains is not None:
        q, k = norm(q, heads.gains[0], heads.eps), norm(k, heads.gains[-1], heads.eps)
    if rotation:
        q, k = rotate(q, k, *rotation)
    return _kept(write, q, k, v, cache, cells)


reference = functools.partial(_in_steps, (_views, rms_norm.reference, rope.reference, kv_write.reference))


def parts(choose: Callable[..., Kernel], c: Call) -> Kernel:
    norm = choose(rms_norm.RMS_NORM, width=c.head_dim) if c.normed else rms_norm.reference
    write = choose(kv_write.KV_WRITE) if c.cached else kv_write.reference
    return functools.partial(_in_steps, (_gathering(), norm, choose(rope.ROPE, head_dim=c.head_dim), write))


def native(qkv: Tensor, heads: Heads, rotation: Pair | None, cache: Pair | None, cells: Tensor | None) -> Split:
    """q and k go through the norm and the rotation as one tensor."""
    qk, v = qkv.view(*qkv.shape[:2], -1, heads.dim).split_with_sizes([heads.q + heads.kv, heads.kv], 2)
    if heads.gains is not None:
        qk = rms_norm.native(qk, heads.gains, heads.eps)
    if rotation:
        low, high = qk.chunk(2, -1)
        qk = (qk * rotation[0]).addcmul_(torch.cat([-high, low], -1), rotation[1])
    q, k = qk.split_with_sizes([heads.q, heads.kv], 2)
    return _kept(kv_write.reference, q, k, v, cache, cells)


def head_arguments(qkv: Tensor, heads: Heads, rotation: Pair | None) -> tuple[list[Tensor | None], dict[str, int]]:
    """The leading arguments and constants of both kernels in `triton/heads.py`."""
    gains = (None, None) if heads.gains is None else (heads.gains[0], heads.gains[-1])
    tables = [table.contiguous() for table in rotation] if rotation else (None, None)
    return [qkv.contiguous(), *gains, *tables], {"HEADS": heads.q, "KV_HEADS": heads.kv, "HALF": heads.dim // 2}


def plan(qkv: Tensor, heads: Heads, rotation: Pair | None, cache: Pair | None, cells: Tensor | None) -> Launch:
    batch, tokens, _ = qkv.shape
    q = qkv.new_empty(batch, tokens, heads.q, heads.dim)
    result = q, *(cache or (qkv.new_empty(batch, tokens, heads.kv, heads.dim) for _ in "kv"))
    args, sizes = head_arguments(qkv, heads, rotation)
    sizes |= {"Q_TILE": tile(heads.q), "KV_TILE": tile(heads.kv)}
    return Launch("heads.split_qkv", batch * tokens, (*args, cells, *result, heads.eps), sizes, result)


def head_examples(c: Call, draw: Draw, batch: int, tokens: int) -> Iterator[tuple[Tensor, Heads, Pair | None]]:
    """Yield a projection and its heads, first with RoPE and then without."""
    gains = torch.cat([draw(1, c.head_dim).expand(count, -1) for count in (c.heads, c.kv_heads)]) if c.normed else None
    angles = draw(batch, tokens, 1, c.head_dim // 2).repeat(1, 1, 1, 2)
    for rotation in ((angles.cos(), angles.sin()), None):
        qkv = draw(batch, tokens, (c.heads + 2 * c.kv_heads) * c.head_dim)
        yield qkv, Heads(c.heads, c.kv_heads, c.head_dim, 0.1, gains), rotation


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    cache = tuple(draw(2, 8, c.kv_heads, c.head_dim) for _ in "kv"), torch.tensor([15, 3, 4, 0])
    for start in head_examples(c, draw, 2, 2):
        yield *start, *(cache if c.cached else (None, None))


HEAD_LIMITS = {**COMMON_HEADS, "at most 32 heads": lambda c: c.heads <= 32}
SPLIT_QKV = Operator(
    "split_qkv",
    reference,
    (Implementation("triton", plan, TRITON, HEAD_LIMITS), Implementation("torch", native, NOT_ASCEND)),
    parts,
    examples,
    writes=(3,),
)
