"""Grouped-query attention over a KV cache. Sizes: `tokens` (queries per row), `heads`, `kv_heads`, `head_dim`,
`paged`.

q is (batch, tokens, heads, dim), keys and values are (pages, page size, kv heads, dim), and the result is
(batch, tokens, heads * dim).

With the size `interleaved`, q is (batch, tokens, heads of a group, kv heads, dim), and the result's heads are in that
order too. Only the chips in `REDUCED` take this form.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.ops.contract import CUDA, HALF, NOT_ASCEND, Call, Draw, Implementation, Launch, Operator, on_ascend

PAGE = 128  # the one page size that Ascend's attention takes for both prefill and decode
_MOST_ROWS = 256  # of the incremental attention on 310P


class CacheView(NamedTuple):
    """Says where one call writes in a KV cache, and what it reads.

    A graph fixes `length` at capture. So everything that changes between replays must be in the tensors.
    """

    cells: Tensor | None  # (batch * tokens,) where the new keys go; None if they are attended to as they are
    length: int  # positions read per row
    hidden: Tensor | None  # (batch, 1, tokens, whole pages); True hides a position, the reverse of SDPA
    pages: Tensor | None  # (batch, length / page size) int32; None if row i is page i
    spans: list[slice | Tensor] | None = None  # only on the CPU, for one query per row: the cells that each row sees
    derived: dict[int | str, Tensor] | None = None  # what an implementation makes of this view, so that layers share it


def as_one(first: Tensor, second: Tensor) -> Tensor | None:
    """Both as one view, (2, ...), if the second follows the first in memory. One kernel can then serve both."""
    follows = second.storage_offset() == first.storage_offset() + first.numel() and first.shape == second.shape
    shared = first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    if not (follows and shared and first.is_contiguous() and second.is_contiguous()):
        return None
    return first.as_strided((2, first.numel()), (first.numel(), 1)).view(2, *first.shape)


def _rows(cache: Tensor, view: CacheView, batch: int) -> Tensor:
    """(batch, kv heads, length, dim). PyTorch has no paged attention, so pages are gathered here."""
    if view.pages is None:
        return cache[:batch, : view.length].transpose(1, 2)
    return cache.index_select(0, view.pages.flatten()).view(batch, view.length, *cache.shape[2:]).transpose(1, 2)


def reference(q: Tensor, keys: Tensor, values: Tensor, view: CacheView) -> Tensor:
    """This does not call SDPA, because torch-npu turns SDPA into a training kernel that is not meant for graphs."""
    batch, tokens, *_, dim = q.shape
    k, v = _rows(keys, view, batch).to(q.dtype), _rows(values, view, batch).to(q.dtype)
    by_head = q.transpose(1, q.dim() - 2)
    grouped = by_head.reshape(batch, k.shape[1], -1, dim)
    scores = ((grouped * dim**-0.5) @ k.transpose(2, 3)).view(batch, -1, tokens, view.length).float()
    if view.hidden is not None:
        scores.masked_fill_(view.hidden[..., : view.length], -torch.inf)
    weights = scores.softmax(-1).to(q.dtype).view(batch, k.shape[1], -1, view.length)
    return (weights @ v).view(by_head.shape).transpose(1, q.dim() - 2).flatten(2)


def _mask_as_bias(q: Tensor, view: CacheView, heads: int) -> Tensor:
    """It is finite, because minus infinity in a bias gives NaN (llama.cpp-omni pull request 89)."""
    assert view.hidden is not None
    kept = {} if view.derived is None else view.derived
    if heads not in kept:
        zeros = q.new_zeros(len(q), heads, *view.hidden.shape[2:])
        kept[heads] = zeros.masked_fill_(view.hidden, torch.finfo(q.dtype).min / 2)
    return kept[heads]


def matmuls(q: Tensor, keys: Tensor, values: Tensor, view: CacheView) -> Tensor:
    """One gather reads keys and values, one add scales and masks the scores, and they stay in half precision.

    310P's fused kernel for several queries takes a mask only if there are as many queries as keys
    (prompt_flash_attention_tiling.cpp in CANN's ops-transformer).
    """
    batch, _, heads, dim = q.shape
    assert view.pages is not None
    if (both := as_one(keys, values)) is not None:
        k, v = both.index_select(1, view.pages.flatten()).view(2, batch, view.length, heads, dim).transpose(2, 3)
    else:
        k, v = _rows(keys, view, batch), _rows(values, view, batch)
    scores = torch.add(_mask_as_bias(q, view, 1), q.transpose(1, 2) @ k.mT, alpha=dim**-0.5)
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


def _unmasked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """For one query per row. The heads of a group are passed as the queries of one head, so keys are read once."""
    batch, groups, _, dim = k.shape
    return F.scaled_dot_product_attention(q.view(batch, groups, -1, dim), k, v).reshape(batch, 1, -1)


def native(q: Tensor, keys: Tensor, values: Tensor, view: CacheView) -> Tensor:
    if view.spans:
        k, v = (cache.view(1, -1, *cache.shape[2:]).transpose(1, 2) for cache in (keys, values))
        rows = [_unmasked(q[row], k[:, :, span], v[:, :, span]) for row, span in enumerate(view.spans)]
        return rows[0] if len(rows) == 1 else torch.cat(rows)
    batch, tokens, _, _ = q.shape
    k, v = _rows(keys, view, batch), _rows(values, view, batch)
    if view.hidden is None and tokens == 1:
        return _unmasked(q, k, v)
    visible = None if view.hidden is None else ~view.hidden[..., : view.length]
    return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, visible, enable_gqa=True).transpose(1, 2).flatten(2)


def _ascend_cache(keys: Tensor, values: Tensor, view: CacheView, batch: int) -> dict[str, object]:
    """The keyword arguments that describe the cache to both Ascend kernels."""
    if view.pages is None:
        keys, values = keys[:batch], values[:batch]
    paging = {} if view.pages is None else {"block_table": view.pages, "block_size": keys.shape[1]}
    return {"key": keys.flatten(2), "value": values.flatten(2), "atten_mask": view.hidden, **paging}


def fused_infer(q: Tensor, keys: Tensor, values: Tensor, view: CacheView, shift: Tensor | None = None) -> Tensor:
    batch, _, heads, dim = q.shape
    return torch.ops.npu.npu_fused_infer_attention_score(
        q.flatten(2),
        **_ascend_cache(keys, values, view, batch),
        pse_shift=shift,
        actual_seq_lengths_kv=[view.length] * batch,
        num_heads=heads,
        num_key_value_heads=keys.shape[2],
        scale=dim**-0.5,
        input_layout="BSH",
    )[0]


def shifted(q: Tensor, keys: Tensor, values: Tensor, view: CacheView) -> Tensor:
    """Calls the same kernel with a bias instead of the mask, because some cards get the mask wrong past 512 keys.

    The kernel does not broadcast a bias over heads (vllm-ascend issue 15503).
    """
    if view.hidden is None:
        return fused_infer(q, keys, values, view)
    return fused_infer(q, keys, values, view._replace(hidden=None), _mask_as_bias(q, view, q.shape[2]))


@functools.cache
def _other_groups(heads: int, groups: int, positions: int, device: torch.device) -> Tensor:
    """(1, 1, heads, positions * groups): True where a key belongs to another group than the query head."""
    own = torch.arange(heads)[:, None] // (heads // groups)
    return (own != torch.arange(groups).repeat(positions))[None, None].to(device)


def heads_as_queries(q: Tensor, keys: Tensor, values: Tensor, view: CacheView) -> Tensor:
    """Calls the same kernel with one head: a row's query heads are its queries, and a mask keeps each to its group.

    The kernel gives a core one KV head of one row at a time, at a fixed cost. At a large batch that cost is most of its
    time. Here a core takes a whole row. It multiplies more, but the cube unit would have padded those rows anyway.
    """
    (batch, _, heads, dim), (_, page, groups, _) = q.shape, keys.shape
    kept = {} if view.derived is None else view.derived
    if "mask" not in kept:
        mask = _other_groups(heads, groups, page if view.pages is None else view.length, q.device)
        if view.hidden is not None:
            mask = mask | view.hidden[..., None].expand(-1, -1, -1, -1, groups).flatten(3)
        kept["mask"] = mask
        if view.pages is not None:
            kept["pages"] = torch.add(_counting(groups, q.device), view.pages[:, :, None], alpha=groups).flatten(1)
    rows = page * groups if view.pages is None else page
    flat = CacheView(None, view.length * groups, kept["mask"], kept.get("pages"))
    keys, values = (each.view(-1, rows, 1, dim) for each in (keys, values))
    return fused_infer(q.view(batch, heads, 1, dim), keys, values, flat).view(batch, 1, -1)


@functools.cache
def _counting(size: int, device: torch.device) -> Tensor:
    return torch.arange(size, dtype=torch.int32).to(device)


def incremental(q: Tensor, keys: Tensor, values: Tensor, view: CacheView) -> Tensor:
    """CANN's incremental attention has no grouped heads on 310P, so each of its rows has one query head of every group.

    With pages, those rows can share their keys and so one call. But CANN wants as many pages as all its rows read.
    """

    def attend(rows: Tensor, view: CacheView) -> Tensor:
        return torch.ops.npu.npu_incre_flash_attention(
            rows.view(len(rows), 1, -1),
            **_ascend_cache(keys, values, view, len(rows)),
            actual_seq_lengths=[view.length] * len(rows),
            num_heads=groups,
            scale_value=dim**-0.5,
            input_layout="BSH",
        ).view(rows.shape)

    batch, groups, dim, interleaved = len(q), keys.shape[2], q.shape[-1], q.dim() == 5
    members = q[:, 0] if interleaved else q.view(batch, groups, -1, dim).transpose(1, 2)
    count, kept = members.shape[1], {} if view.derived is None else view.derived
    if (
        view.pages is None
        or view.hidden is None
        or count * view.pages.numel() > len(keys)
        or count * batch > _MOST_ROWS
    ):
        results = [attend(rows, view) for rows in members.transpose(0, 1).contiguous()]
        return torch.stack(results, 1 if interleaved else 2).view(batch, 1, -1)
    if f"{count} masks" not in kept:
        kept[f"{count} masks"] = view.hidden.repeat(1, count, 1, 1).view(-1, *view.hidden.shape[1:])
        kept[f"{count} pages"] = view.pages.repeat(1, count).view(batch * count, -1)
    repeated = view._replace(hidden=kept[f"{count} masks"], pages=kept[f"{count} pages"])
    result = attend(members.contiguous().flatten(0, 1), repeated).view(members.shape)
    return (result if interleaved else result.transpose(1, 2)).reshape(batch, 1, -1)


def plan(q: Tensor, keys: Tensor, values: Tensor, view: CacheView) -> Launch:
    batch, _, heads, dim = q.shape
    assert view.pages is not None and view.hidden is not None
    out = q.new_empty(batch, 1, heads * dim)
    args = q.contiguous(), keys, values, view.pages.contiguous(), view.hidden.contiguous(), out, view.length, dim**-0.5
    sizes = {"HEADS": heads, "KV_HEADS": keys.shape[2], "DIM": dim, "PAGE": keys.shape[1]}
    return Launch("cuda.paged_attention", batch * heads, args, sizes, out)


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    """With pages, the first row sees part of its second page, and the second row sees nothing of its first page."""
    if c.paged:
        page, places = PAGE, torch.arange(2 * PAGE) - torch.arange(c.tokens)[:, None]
        hidden = torch.stack([places > PAGE + 4, places < PAGE + 9])[:, None]
        view = CacheView(None, 2 * PAGE, hidden, torch.tensor([[3, 0], [1, 2]], dtype=torch.int32))
    else:
        page, view = 5, CacheView(None, 5, None, None)
    heads = (c.heads // c.kv_heads, c.kv_heads) if getattr(c, "interleaved", False) else (c.heads,)
    yield draw(2, c.tokens, *heads, c.head_dim), *(draw(4, page, c.kv_heads, c.head_dim) for _ in "kv"), view


COMMON_HEADS = {"heads of 64 or 128": lambda c: c.head_dim in (64, 128)}
_FUSED_INFER = on_ascend(HALF, operators="full")
_REDUCED = on_ascend([torch.float16], operators="reduced")
_ONE_QUERY = {"one query per row": lambda c: c.tokens == 1}
_PAGED = {"a paged cache": lambda c: getattr(c, "paged", False)}
_HEAD_LIMITS = {
    "heads of at most 512, in steps of 16": lambda c: c.head_dim <= 512 and c.head_dim % 16 == 0,
    "at most 256 heads, 64 to a KV head": lambda c: c.heads <= min(256, 64 * c.kv_heads),
}
ATTENTION = Operator(
    "attention",
    reference,
    (
        Implementation("npu_fused_infer_attention_score", fused_infer, _FUSED_INFER, _HEAD_LIMITS),
        Implementation("pse_shift", shifted, _FUSED_INFER, _HEAD_LIMITS, variant_of="npu_fused_infer_attention_score"),
        Implementation(
            "heads_as_queries",
            heads_as_queries,
            _FUSED_INFER,
            {**_ONE_QUERY, **COMMON_HEADS, "4 KV heads or more": lambda c: c.kv_heads >= 4},
            variant_of="npu_fused_infer_attention_score",
            timed_only=True,
        ),
        Implementation("npu_incre_flash_attention", incremental, _REDUCED, _ONE_QUERY | _HEAD_LIMITS),
        # The scores of models with grouped heads, such as Qwen2, can overflow float16 before they are scaled.
        Implementation("matmuls", matmuls, _REDUCED, {**_PAGED, "no grouped heads": lambda c: c.heads == c.kv_heads}),
        Implementation("triton", plan, CUDA, {**_ONE_QUERY, **COMMON_HEADS, **_PAGED}),
        Implementation("torch", native, NOT_ASCEND),
    ),
    examples=examples,
)
