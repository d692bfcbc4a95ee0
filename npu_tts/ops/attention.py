"""Grouped-query attention over a KV cache. Sizes: `tokens` (queries per row), `heads`, `kv_heads`, `head_dim`.

q is (batch, tokens, heads, dim), keys and values are (pages, page size, kv heads, dim), and the result is
(batch, tokens, heads * dim).
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.ops.contract import HALF, NOT_ASCEND, Form, Operator


@dataclass(frozen=True)
class CacheView:
    """Where one call writes in a KV cache and what it reads.

    A capture freezes `length`. What changes between replays is therefore in the tensors.
    """

    cells: Tensor | None  # (batch * tokens,) where the new keys go; None if they are attended to as they are
    length: int  # positions read per row
    hidden: Tensor | None  # (batch, 1, tokens, whole pages); True hides a position, the reverse of SDPA
    pages: Tensor | None  # (batch, length / page size) int32; None if row i is page i


def _rows(cache: Tensor, view: CacheView, batch: int) -> Tensor:
    """(batch, kv heads, length, dim). PyTorch has no paged attention, so pages are gathered here."""
    rows = cache[:batch] if view.pages is None else cache.index_select(0, view.pages.flatten())
    return rows.view(batch, -1, *cache.shape[2:])[:, : view.length].transpose(1, 2)


def reference(q: Tensor, keys: Tensor, values: Tensor, view: CacheView) -> Tensor:
    """Spelled out, because torch-npu turns SDPA into a training kernel that is not meant for graphs."""
    batch, tokens, _, dim = q.shape
    k, v = _rows(keys, view, batch), _rows(values, view, batch)
    grouped = q.transpose(1, 2).reshape(batch, k.shape[1], -1, dim)
    scores = ((grouped * dim**-0.5) @ k.transpose(2, 3)).view(batch, -1, tokens, view.length).float()
    if view.hidden is not None:
        scores.masked_fill_(view.hidden[..., : view.length], -torch.inf)
    weights = scores.softmax(-1).to(q.dtype).view(batch, k.shape[1], -1, view.length)
    return (weights @ v).view(batch, -1, tokens, dim).transpose(1, 2).flatten(2)


def native(q: Tensor, keys: Tensor, values: Tensor, view: CacheView) -> Tensor:
    k, v = _rows(keys, view, len(q)), _rows(values, view, len(q))
    visible = None if view.hidden is None else ~view.hidden[..., : view.length]
    return F.scaled_dot_product_attention(q.transpose(1, 2), k, v, visible, enable_gqa=True).transpose(1, 2).flatten(2)


def _ascend_cache(keys: Tensor, values: Tensor, view: CacheView, batch: int) -> dict[str, object]:
    """The cache as both Ascend kernels take it."""
    if view.pages is None:
        keys, values = keys[:batch], values[:batch]
    paging = {} if view.pages is None else {"block_table": view.pages, "block_size": keys.shape[1]}
    return {"key": keys.flatten(2), "value": values.flatten(2), "atten_mask": view.hidden, **paging}


def fused_infer(q: Tensor, keys: Tensor, values: Tensor, view: CacheView) -> Tensor:
    batch, _, heads, dim = q.shape
    return torch.ops.npu.npu_fused_infer_attention_score(
        q.flatten(2),
        **_ascend_cache(keys, values, view, batch),
        actual_seq_lengths_kv=[view.length] * batch,
        num_heads=heads,
        num_key_value_heads=keys.shape[2],
        scale=dim**-0.5,
        input_layout="BSH",
    )[0]


def incremental(q: Tensor, keys: Tensor, values: Tensor, view: CacheView) -> Tensor:
    """CANN has no grouped heads on 310P, so each call takes one query head of every group."""
    batch, groups, dim = len(q), keys.shape[2], q.shape[3]
    results = [
        torch.ops.npu.npu_incre_flash_attention(
            members.view(batch, 1, -1),
            **_ascend_cache(keys, values, view, batch),
            actual_seq_lengths=[view.length] * batch,
            num_heads=groups,
            scale_value=dim**-0.5,
            input_layout="BSH",
        ).view(batch, groups, dim)
        for members in q.view(batch, groups, -1, dim).movedim(2, 0).contiguous()
    ]
    return torch.stack(results, 2).view(batch, 1, -1)


_HEAD_LIMITS = {
    "heads of at most 512, in steps of 16": lambda c: c.head_dim <= 512 and c.head_dim % 16 == 0,
    "at most 256 heads, 64 to a KV head": lambda c: c.heads <= min(256, 64 * c.kv_heads),
}
ATTENTION = Operator(
    "attention",
    reference,
    (
        Form("npu_fused_infer_attention_score", fused_infer, {"910B": HALF, "A3": HALF}, _HEAD_LIMITS),
        Form(
            "npu_incre_flash_attention",
            incremental,
            {"310P": (torch.float16,)},
            {"one query per row": lambda c: c.tokens == 1, **_HEAD_LIMITS},
        ),
        Form("torch", native, NOT_ASCEND),
    ),
)
