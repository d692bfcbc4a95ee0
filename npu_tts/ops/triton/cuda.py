"""Paged attention and int8 matmuls for CUDA. Ascend has vendor kernels for both, and PyTorch has none."""

# Triton reads a kernel's annotations, and its pointers have none.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="import-not-found"
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["work", "length"])
def paged_attention(
    work, q, keys, values, pages, hidden, out, length, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    """An item is the one query of one head of one row. Hidden positions are never read."""
    dim, place = tl.arange(0, DIM), tl.arange(0, PAGE)
    for item in range(tl.program_id(0), work, tl.num_programs(0)):
        row, kv_head = item // HEADS, item % HEADS // (HEADS // KV_HEADS)
        query = tl.load(q + item * DIM + dim).to(tl.float32) * scale
        # A finite floor, so that a page with nothing visible changes nothing.
        top, total, mixed = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32), tl.zeros((DIM,), tl.float32)
        for first in range(row * length, (row + 1) * length, PAGE):
            visible = tl.load(hidden + first + place) == 0
            page = tl.load(pages + first // PAGE).to(tl.int64) * PAGE * KV_HEADS * DIM
            tile = (place[:, None] * KV_HEADS + kv_head) * DIM + dim[None, :]
            k = tl.load(keys + page + tile, mask=visible[:, None], other=0.0).to(tl.float32)
            v = tl.load(values + page + tile, mask=visible[:, None], other=0.0).to(tl.float32)
            scores = tl.where(visible, tl.sum(k * query[None, :], axis=1), -float("inf"))
            higher = tl.maximum(top, tl.max(scores, axis=0))
            weights, fade = tl.exp(scores - higher), tl.exp(top - higher)
            total = total * fade + tl.sum(weights, axis=0)
            mixed = mixed * fade + tl.sum(weights[:, None] * v, axis=0)
            top = higher
        tl.store(out + item * DIM + dim, (mixed / total).to(out.dtype.element_ty))


@triton.jit(do_not_specialize=["work", "tokens"])
def int8_linear(
    work, x, weight, scale, out, tokens,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """An item is a tile of the result. TF32 holds every float16, bfloat16 and int8 exactly."""
    ACROSS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    for item in range(tl.program_id(0), work, tl.num_programs(0)):
        token = item // ACROSS * ROWS + tl.arange(0, ROWS)[:, None]
        column = item % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, INPUTS, DEPTH):
            depth = first + tl.arange(0, DEPTH)
            left = tl.load(x + token * INPUTS + depth[None, :], (token < tokens) & (depth[None, :] < INPUTS), 0.0)
            right = tl.load(
                weight + column * INPUTS + depth[:, None], (column < OUTPUTS) & (depth[:, None] < INPUTS), 0
            )
            total += tl.dot(left.to(tl.float32), right.to(tl.float32))
        total *= tl.load(scale + column, mask=column < OUTPUTS, other=0.0).to(tl.float32)
        tl.store(out + token * OUTPUTS + column, total.to(out.dtype.element_ty), (token < tokens) & (column < OUTPUTS))
