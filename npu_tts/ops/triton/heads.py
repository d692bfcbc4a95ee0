"""Kernels that read a merged QKV projection: `split_qkv` and `short_attention`. They hold a head as two halves."""

# Triton reads a kernel's annotations, and its pointers have none.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="import-not-found"
import triton
import triton.language as tl


@triton.jit
def _prepared(source, present, gain, cos, sin, eps, HALF: tl.constexpr):
    """Normalise and rotate heads. `source`, `cos` and `sin` point to low halves that broadcast to (rows, HALF)."""
    low = tl.load(source, mask=present, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, mask=present, other=0.0).to(tl.float32)
    if gain is not None:
        inverse = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / (2 * HALF) + eps)[:, None]
        low = low * inverse * tl.load(gain + tl.arange(0, HALF)).to(tl.float32)[None, :]
        high = high * inverse * tl.load(gain + HALF + tl.arange(0, HALF)).to(tl.float32)[None, :]
    if cos is not None:
        low, high = low * cos - high * sin, high * cos + low * sin
    return low, high


@triton.jit
def _store_halves(place, present, low, high, HALF: tl.constexpr):
    tl.store(place, low.to(place.dtype.element_ty), mask=present)
    tl.store(place + HALF, high.to(place.dtype.element_ty), mask=present)


@triton.jit
def _angle(table, token, HALF: tl.constexpr):
    """(1, HALF). Both halves of a table's row are the same."""
    return tl.load(table + token * 2 * HALF + tl.arange(0, HALF)).to(tl.float32)[None, :]


@triton.jit(do_not_specialize=["work"])
def split_qkv(
    work, qkv, q_gain, k_gain, cos_table, sin_table, cells, q, keys, values, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, Q_TILE: tl.constexpr, KV_TILE: tl.constexpr,
):  # fmt: skip
    """An item is a token."""
    DIM: tl.constexpr = 2 * HALF
    q_heads, kv_heads = tl.arange(0, Q_TILE)[:, None], tl.arange(0, KV_TILE)[:, None]
    q_tile, kv_tile = q_heads * DIM + tl.arange(0, HALF)[None, :], kv_heads * DIM + tl.arange(0, HALF)[None, :]
    for token in range(tl.program_id(0), work, tl.num_programs(0)):
        row = qkv + token * (HEADS + 2 * KV_HEADS) * DIM
        cos = None if cos_table is None else _angle(cos_table, token, HALF)
        sin = None if sin_table is None else _angle(sin_table, token, HALF)
        cell = (token if cells is None else tl.load(cells + token)) * KV_HEADS * DIM

        q_low, q_high = _prepared(row + q_tile, q_heads < HEADS, q_gain, cos, sin, eps, HALF)
        _store_halves(q + token * HEADS * DIM + q_tile, q_heads < HEADS, q_low, q_high, HALF)
        k_low, k_high = _prepared(row + HEADS * DIM + kv_tile, kv_heads < KV_HEADS, k_gain, cos, sin, eps, HALF)
        _store_halves(keys + cell + kv_tile, kv_heads < KV_HEADS, k_low, k_high, HALF)
        whole = tl.arange(0, KV_TILE * DIM)
        v = tl.load(row + (HEADS + KV_HEADS) * DIM + whole, mask=whole < KV_HEADS * DIM)
        tl.store(values + cell + whole, v, mask=whole < KV_HEADS * DIM)


@triton.jit(do_not_specialize=["work", "start"])
def short_attention(
    work, qkv, q_gain, k_gain, cos_table, sin_table, keys, values, out, start, eps, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, TOKENS: tl.constexpr, CAPACITY: tl.constexpr,
    NEW_TILE: tl.constexpr, PAST_TILE: tl.constexpr,
):  # fmt: skip
    """An item is one query head of one row.

    Each item prepares the new keys for itself and reads only older ones from the cache, so none waits for another.
    """
    DIM: tl.constexpr = 2 * HALF
    WIDTH: tl.constexpr = (HEADS + 2 * KV_HEADS) * DIM
    CELL: tl.constexpr = KV_HEADS * DIM
    half, whole = tl.arange(0, HALF)[None, :], tl.arange(0, DIM)[None, :]
    new = tl.arange(0, NEW_TILE)[:, None]
    order = tl.arange(0, NEW_TILE).to(tl.float32)
    for item in range(tl.program_id(0), work, tl.num_programs(0)):
        row, head = item // HEADS, item % HEADS
        kv_head = head // (HEADS // KV_HEADS)
        first = row * TOKENS
        angles = (first + new) * DIM + half
        cos = None if cos_table is None else tl.load(cos_table + angles, mask=new < TOKENS, other=0.0).to(tl.float32)
        sin = None if sin_table is None else tl.load(sin_table + angles, mask=new < TOKENS, other=0.0).to(tl.float32)
        source = qkv + first * WIDTH + (HEADS + kv_head) * DIM
        k_low, k_high = _prepared(source + new * WIDTH + half, new < TOKENS, k_gain, cos, sin, eps, HALF)
        v = tl.load(source + CELL + new * WIDTH + whole, mask=new < TOKENS, other=0.0)

        page = row * CAPACITY * CELL + kv_head * DIM
        if keys is not None:  # noqa: SIM102
            if head % (HEADS // KV_HEADS) == 0:
                _store_halves(keys + page + (start + new) * CELL + half, new < TOKENS, k_low, k_high, HALF)
                tl.store(values + page + (start + new) * CELL + whole, v, mask=new < TOKENS)
        if PAST_TILE > 0:
            past = tl.arange(0, PAST_TILE)[:, None]
            old_low = tl.load(keys + page + past * CELL + half, mask=past < start, other=0.0).to(tl.float32)
            old_high = tl.load(keys + page + HALF + past * CELL + half, mask=past < start, other=0.0).to(tl.float32)
            old_v = tl.load(values + page + past * CELL + whole, mask=past < start, other=0.0).to(tl.float32)

        for token in range(TOKENS):
            q_cos = None if cos_table is None else _angle(cos_table, first + token, HALF)
            q_sin = None if sin_table is None else _angle(sin_table, first + token, HALF)
            query = qkv + (first + token) * WIDTH + head * DIM + half
            q_low, q_high = _prepared(query, half < HALF, q_gain, q_cos, q_sin, eps, HALF)
            scores = tl.sum(k_low * q_low + k_high * q_high, axis=1) * scale
            visible = TOKENS if keys is None else token + 1
            scores = tl.where(order < visible + 0.0, scores, -float("inf"))
            top = tl.max(scores, axis=0)
            if PAST_TILE > 0:
                old = tl.sum(old_low * q_low + old_high * q_high, axis=1) * scale
                old = tl.where(tl.arange(0, PAST_TILE).to(tl.float32) < start + 0.0, old, -float("inf"))
                top = tl.maximum(top, tl.max(old, axis=0))
            weights = tl.exp(scores - top)
            total, mixed = tl.sum(weights, axis=0), tl.sum(weights[:, None] * v.to(tl.float32), axis=0)
            if PAST_TILE > 0:
                old_weights = tl.exp(old - top)
                total += tl.sum(old_weights, axis=0)
                mixed += tl.sum(old_weights[:, None] * old_v, axis=0)
            place = out + ((first + token) * HEADS + head) * DIM + tl.arange(0, DIM)
            tl.store(place, (mixed / total).to(out.dtype.element_ty))
