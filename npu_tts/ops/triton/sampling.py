"""Top-k and top-p sampling without a sort."""

# Triton reads a kernel's annotations, and its pointers have none.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="import-not-found"
import triton
import triton.language as tl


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


@triton.jit
def _draw(chances, goal, SIZE: tl.constexpr):
    """Return the last place that has a chance and starts at or below `goal`, and how far below it starts.

    The place is an fp32 number. If all chances are NaN it is 0, so it is always valid.
    """
    place = tl.arange(0, SIZE).to(tl.float32)
    starts = tl.sum(tl.where(place[None, :] < place[:, None], chances[None, :], 0.0), axis=1)
    drawn = tl.max(tl.where(starts <= goal, tl.where(chances > 0, place, 0.0), 0.0), axis=0)
    return drawn, goal - tl.sum(tl.where(place == drawn, starts, 0.0), axis=0)


@triton.jit(do_not_specialize=["work"])
def next_token(
    work, logits, inverse_temperature, top_k, top_p, noise, factors, bans, ids,
    VOCABULARY: tl.constexpr, TILE: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """An item is a row."""
    GROUPS: tl.constexpr = TILE // GROUP
    index, groups = tl.arange(0, TILE), tl.arange(0, GROUPS).to(tl.float32)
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

        grouped = tl.reshape(tl.where(scores >= cut, tl.exp(scores - top), 0.0), (GROUPS, GROUP))
        sums = tl.sum(grouped, axis=1)
        group, rest = _draw(sums, tl.load(noise + row) * tl.sum(sums, axis=0), GROUPS)
        member, _ = _draw(tl.sum(tl.where(groups[:, None] == group, grouped, 0.0), axis=0), rest, GROUP)
        tl.store(ids + row, (group * GROUP + member).to(tl.int32).to(tl.int64))


@triton.jit
def _draw_piece(chances, goal, PIECES: tl.constexpr, SIZE: tl.constexpr):
    """Draw one of the equal pieces of a vector. Return its first place, what is left of `goal`, and its chances."""
    pieces = tl.reshape(chances, (PIECES, SIZE))
    piece, rest = _draw(tl.sum(pieces, axis=1), goal, PIECES)
    return (
        piece * SIZE,
        rest,
        tl.sum(pieces * tl.where(tl.arange(0, PIECES).to(tl.float32) == piece, 1.0, 0.0)[:, None], axis=0),
    )


@triton.jit
def _draw_id(chances, noise, TILE: tl.constexpr):
    """It takes three small draws, since `_draw` needs memory for the square of its size. The id is an fp32 number."""
    first, rest, piece = _draw_piece(chances, noise * tl.sum(chances, axis=0), 16, TILE // 16)
    second, rest, part = _draw_piece(piece, rest, 16, TILE // 256)
    return first + second + _draw(part, rest, TILE // 256)[0]


@triton.jit(do_not_specialize=["work", "window"])
def repetition_aware(
    work, scores, top_k, top_p, noise, recent, ids, window, repeats, VOCABULARY: tl.constexpr, TILE: tl.constexpr
):
    """An item is a row. Both draws are one loop's turns, so they share their on-chip memory."""
    for row in range(tl.program_id(0), work, tl.num_programs(0)):
        drawn, seen, k = -1.0, repeats, tl.load(top_k + row)
        for turn in range(2):
            if seen >= repeats:
                index = tl.arange(0, TILE)
                chances = tl.load(scores + row * VOCABULARY + index, mask=index < VOCABULARY, other=-float("inf"))
                chances = tl.where(index.to(tl.float32) == drawn, -float("inf"), chances)
                chances = tl.exp(chances - tl.max(chances, axis=0))
                cut = tl.where(k == 1, 1.0, 0.0)
                if turn == 0:
                    cut = _cut(chances, chances, tl.load(top_p + row) * tl.sum(chances, axis=0))
                    cut = tl.maximum(cut, _cut(chances, 1.0, k.to(tl.float32)))
                drawn = _draw_id(tl.where(chances >= cut, chances, 0.0), tl.load(noise + turn * work + row), TILE)
                seen = 0.0
                for place in range(window):
                    seen += tl.where(tl.load(recent + row * window + place) == drawn, 1.0, 0.0)
        tl.store(ids + row, tl.cast(drawn, tl.int32).to(tl.int64))
