"""A matmul of a few rows on the cube unit, with the vector work before and after it."""

# Triton reads a kernel's annotations, and its pointers have none.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="import-not-found"
import triton
import triton.language as tl


@triton.jit
def _times(x, weight, total):
    return tl.dot(x, weight, total, input_precision="ieee")  # CUDA would round float32 to TF32


@triton.jit(do_not_specialize=["work", "rows"])
def norm_swiglu(
    work, x, residual, weight, out, summed, rows, eps,
    WIDTH: tl.constexpr, FFN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """An item is a tile of the result.

    The two addends are multiplied one by one, and the norm's scale is applied to the products. So the cube unit reads
    only from memory, and never waits for the vector unit.
    """
    ACROSS: tl.constexpr = (FFN + COLUMNS - 1) // COLUMNS
    depth = tl.arange(0, DEPTH)[None, :]
    for item in range(tl.program_id(0), work, tl.num_programs(0)):
        row = item // ACROSS * ROWS + tl.arange(0, ROWS)[:, None]
        column, squares = item % ACROSS * COLUMNS + tl.arange(0, COLUMNS), tl.zeros((ROWS,), tl.float32)
        for first in range(0, WIDTH, DEPTH):
            place, present = row * WIDTH + first + depth, (row < rows) & (first + depth < WIDTH)
            total = tl.load(x + place, present, 0.0).to(tl.float32)
            total += tl.load(residual + place, present, 0.0).to(tl.float32)
            squares += tl.sum(total * total, axis=1)
            if item % ACROSS == 0:
                tl.store(summed + place, total.to(summed.dtype.element_ty), present)
        scale = tl.rsqrt(squares / WIDTH + eps)[:, None]

        gate, up = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, WIDTH, DEPTH):
            place, present = row * WIDTH + first + depth, (row < rows) & (first + depth < WIDTH)
            one, other = tl.load(x + place, present, 0.0), tl.load(residual + place, present, 0.0)
            tile, inside = (
                weight + column[:, None] * WIDTH + first + depth,
                (column[:, None] < FFN) & (first + depth < WIDTH),
            )
            to_gate, to_up = tl.trans(tl.load(tile, inside, 0.0)), tl.trans(tl.load(tile + FFN * WIDTH, inside, 0.0))
            gate = _times(other, to_gate, _times(one, to_gate, gate))
            up = _times(other, to_up, _times(one, to_up, up))
        gate, up = gate * scale, up * scale
        result = (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty)
        tl.store(out + row * FFN + column[None, :], result, (row < rows) & (column[None, :] < FFN))
