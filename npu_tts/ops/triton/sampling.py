"""Gumbel noise, and top-k and top-p sampling without a sort."""

# Triton reads a kernel's annotations, and its pointers have none.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="import-not-found"
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["work", "stride"])
def gumbel(work, uniform, noisy, out, stride, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """An item is a piece of a row."""
    ACROSS: tl.constexpr = (WIDTH + TILE - 1) // TILE
    for item in range(tl.program_id(0), work, tl.num_programs(0)):
        row, index = item // ACROSS, item % ACROSS * TILE + tl.arange(0, TILE)
        drawn = tl.maximum(tl.load(uniform + row * stride + index, mask=index < WIDTH, other=0.5), 1e-20)
        tl.store(out + row * WIDTH + index, -tl.load(noisy + row) * tl.log(-tl.log(drawn)), mask=index < WIDTH)


@triton.jit
def _as_float(rank):
    """The fp32 number at this place among all fp32 numbers in order, counted from zero."""
    return (rank ^ ((rank >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _cut(scores, weights, goal):
    """Find the highest score for which the weights of it and all higher scores sum to `goal`, or minus infinity.

    This is a bisection over the fp32 numbers themselves, so it is exact after 32 steps and keeps every tie.
    """
    low, high = tl.full((), -0x7F800001, tl.int32), tl.full((), 0x7F800000, tl.int32)
    for _ in range(32):
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        enough = tl.sum(tl.where(scores >= _as_float(middle), weights, 0.0), axis=0) >= goal
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    return _as_float(low)


@triton.jit(do_not_specialize=["work", "noise_stride"])
def next_token(
    work, logits, inverse_temperature, top_k, top_p, noise, factors, bans, ids, noise_stride,
    VOCABULARY: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """An item is a row."""
    index = tl.arange(0, TILE)
    for row in range(tl.program_id(0), work, tl.num_programs(0)):
        tokens = row * VOCABULARY + index
        scores = tl.load(logits + tokens, mask=index < VOCABULARY, other=-float("inf")).to(tl.float32)
        if factors is not None:
            factor = tl.load(factors + tokens, mask=index < VOCABULARY, other=1.0)
            scores = tl.where(scores > 0, scores / factor, scores * factor)
        if bans is not None:
            scores += tl.load(bans + tokens, mask=index < VOCABULARY, other=0.0)
        scores *= tl.load(inverse_temperature + row)

        k, p, top = tl.load(top_k + row), tl.load(top_p + row), tl.max(scores, axis=0)
        cut = tl.where(k == 1, top, -float("inf"))
        if k > 1:
            cut = _cut(scores, tl.full((TILE,), 1.0, tl.float32), k.to(tl.float32))
        if p < 1:
            chances = tl.where(scores >= cut, tl.exp(scores - top), 0.0)
            cut = tl.maximum(cut, _cut(scores, chances, p * tl.sum(chances, axis=0)))

        row_noise = tl.load(noise + row * noise_stride + index, mask=index < VOCABULARY, other=0.0)
        drawn = tl.where(scores >= cut, scores + row_noise, -float("inf"))
        # Take the first best id. Even after NaN it must be valid, because the next kernel indexes a table with it.
        best = tl.where(drawn >= tl.max(drawn, axis=0), index.to(tl.float32), VOCABULARY - 1.0)
        tl.store(ids + row, tl.min(best, axis=0).to(tl.int32).to(tl.int64))
