"""Writes new keys and values into a cache, at places that the device holds.

k and v are (tokens, heads, dim), the caches (pages, page size, heads, dim), and `cells` (tokens,) counts positions
across all pages. No cell may be named twice.
"""

import torch
from torch import Tensor

from npu_tts.ops.contract import FLOATS, NO_BF16, Form, Operator


def reference(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, cells: Tensor) -> None:
    if k.dtype != keys.dtype:  # a check in float64
        k, v = k.to(keys.dtype), v.to(keys.dtype)
    keys.flatten(0, 1).index_copy_(0, cells, k)
    values.flatten(0, 1).index_copy_(0, cells, v)


def paged(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, cells: Tensor) -> None:
    torch.ops.npu.npu_scatter_pa_kv_cache(k, v, keys, values, cells, cache_mode="Norm")  # the default is a tiled layout


def scatter(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, cells: Tensor) -> None:
    torch.ops.npu.npu_scatter_nd_update_(keys.flatten(0, 1), cells[:, None], k)
    torch.ops.npu.npu_scatter_nd_update_(values.flatten(0, 1), cells[:, None], v)


KV_WRITE = Operator(
    "kv_write",
    reference,
    (
        Form("npu_scatter_pa_kv_cache", paged, {"910B": FLOATS, "A3": FLOATS}),
        Form("npu_scatter_nd_update_", scatter, {"310P": NO_BF16}),
    ),
)
