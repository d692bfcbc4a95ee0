"""Writes new keys and values into a cache, at positions that a device tensor gives.

k and v are (tokens, heads, dim), and the caches are (pages, page size, heads, dim). `cells` is (tokens,) and counts
positions across all pages. No cell may appear twice.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from npu_tts.ops.attention import PAGE, CacheView, as_one
from npu_tts.ops.contract import FLOATS, Call, Draw, Implementation, Kernel, Operator, on_ascend
from npu_tts.ops.store_rows import STORE_ROWS


def reference(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, cells: Tensor) -> None:
    if k.dtype != keys.dtype:  # `compare.precise` has widened k
        k, v = k.to(keys.dtype), v.to(keys.dtype)
    keys.flatten(0, 1).index_copy_(0, cells, k)
    values.flatten(0, 1).index_copy_(0, cells, v)


def paged(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, cells: Tensor) -> None:
    torch.ops.npu.npu_scatter_pa_kv_cache(k, v, keys, values, cells, cache_mode="Norm")  # the default is a tiled layout


def scatter(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, cells: Tensor) -> None:
    torch.ops.npu.npu_scatter_nd_update_(keys.flatten(0, 1), cells[:, None], k)
    torch.ops.npu.npu_scatter_nd_update_(values.flatten(0, 1), cells[:, None], v)


def examples(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    """The caches hold small values, so that one write in the wrong cell gives a large error."""
    caches = (0.01 * draw(2, PAGE, 2, 128) for _ in "kv")
    yield draw(3, 2, 128), draw(3, 2, 128), *caches, torch.tensor([2 * PAGE - 1, 0, 77])


KV_WRITE = Operator(
    "kv_write",
    reference,
    (
        Implementation("npu_scatter_pa_kv_cache", paged, on_ascend(FLOATS, operators="full")),
        Implementation("npu_scatter_nd_update_", scatter, on_ascend(FLOATS, operators="reduced")),
    ),
    examples=examples,
    writes=(2, 3),
)


def in_one_scatter(choose: Callable[..., Kernel]) -> Kernel:
    """For the chips in `REDUCED`: `kv_write` with a view in the place of its cells.

    It takes one kernel if v follows k in memory, and the cache's values follow its keys.
    """
    write, store = choose(KV_WRITE), choose(STORE_ROWS)

    def run(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, view: CacheView) -> None:
        new, cache = as_one(k, v), as_one(keys, values)
        if new is None or cache is None or view.derived is None:
            return write(k, v, keys, values, view.cells)
        assert view.cells is not None
        if (name := f"cells in {keys.shape[:2].numel()}") not in view.derived:
            view.derived[name] = torch.cat([view.cells, view.cells + keys.shape[:2].numel()])
        return store(new.flatten(0, 1), cache.flatten(0, 2), view.derived[name])

    return run
