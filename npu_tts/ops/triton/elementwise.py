"""Snake, the flow solver's update and sums of embeddings. Also RMSNorm and SwiGLU, which only CUDA needs."""

# Triton reads a kernel's annotations, and its pointers have none.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="import-not-found"
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["work", "channels", "time"])
def snake(work, x, frequency, gain, out, channels, time, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """An item is a tile of channels by time."""
    across, down = tl.cdiv(time, COLUMNS), tl.cdiv(channels, ROWS)
    for item in range(tl.program_id(0), work, tl.num_programs(0)):
        channel = item // across % down * ROWS + tl.arange(0, ROWS)
        column = item % across * COLUMNS + tl.arange(0, COLUMNS)
        signal = tl.cast(item // (across * down), tl.int64) * channels * time
        tile = channel[:, None] * time + column[None, :]
        present = (channel[:, None] < channels) & (column[None, :] < time)
        rate = tl.load(frequency + channel, mask=channel < channels, other=0.0).to(tl.float32)
        height = tl.load(gain + channel, mask=channel < channels, other=0.0).to(tl.float32)
        value = tl.load(x + signal + tile, mask=present, other=0.0).to(tl.float32)
        wave = tl.sin(rate[:, None] * value)
        tl.store(out + signal + tile, (value + height[:, None] * wave * wave).to(out.dtype.element_ty), mask=present)


@triton.jit(do_not_specialize=["work", "stride"])
def flow_step(work, velocity, x, guidance, moved, rounded, stride, step, SIZE: tl.constexpr, TILE: tl.constexpr):
    """An item is a row. Its unconditional velocity is `work` rows after its conditional velocity."""
    index = tl.arange(0, TILE)
    for row in range(tl.program_id(0), work, tl.num_programs(0)):
        steered = tl.load(velocity + row * stride + index, mask=index < SIZE, other=0.0).to(tl.float32)
        free = tl.load(velocity + (work + row) * stride + index, mask=index < SIZE, other=0.0).to(tl.float32)
        free *= tl.sum(steered * free, axis=0) / (tl.sum(free * free, axis=0) + 1e-8)
        guided = free + tl.load(guidance + row) * (steered - free)
        value = tl.load(x + row * SIZE + index, mask=index < SIZE, other=0.0) - step * guided
        tl.store(moved + row * SIZE + index, value, mask=index < SIZE)
        tl.store(rounded + row * SIZE + index, value.to(rounded.dtype.element_ty), mask=index < SIZE)


@triton.jit(do_not_specialize=["work"])
def embedding_sum(
    work, table, ids, offsets, addend, out, GROUPS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
):
    """An item is a piece of one token's width."""
    ACROSS: tl.constexpr = (WIDTH + TILE - 1) // TILE
    for item in range(tl.program_id(0), work, tl.num_programs(0)):
        token, index = item // ACROSS, item % ACROSS * TILE + tl.arange(0, TILE)
        total = tl.zeros((TILE,), tl.float32)
        if addend is not None:
            total += tl.load(addend + token * WIDTH + index, mask=index < WIDTH, other=0.0).to(tl.float32)
        for group in range(GROUPS):
            row = tl.load(ids + token * GROUPS + group)
            if offsets is not None:
                row += tl.load(offsets + group)
            total += tl.load(table + row * WIDTH + index, mask=index < WIDTH, other=0.0).to(tl.float32)
        tl.store(out + token * WIDTH + index, total.to(out.dtype.element_ty), mask=index < WIDTH)


@triton.jit(do_not_specialize=["work"])
def add_rms_norm(work, x, residual, gain, normalised, summed, eps, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """An item is a token."""
    index = tl.arange(0, TILE)
    for token in range(tl.program_id(0), work, tl.num_programs(0)):
        row = token * WIDTH + index
        total = tl.load(x + row, mask=index < WIDTH, other=0.0).to(tl.float32)
        total += tl.load(residual + row, mask=index < WIDTH, other=0.0).to(tl.float32)
        tl.store(summed + row, total.to(summed.dtype.element_ty), mask=index < WIDTH)
        total *= tl.rsqrt(tl.sum(total * total, axis=0) / WIDTH + eps)
        total *= tl.load(gain + index, mask=index < WIDTH, other=0.0).to(tl.float32)
        tl.store(normalised + row, total.to(normalised.dtype.element_ty), mask=index < WIDTH)


@triton.jit(do_not_specialize=["work"])
def swiglu(work, gate_up, out, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """An item is a piece of one token's result."""
    ACROSS: tl.constexpr = (WIDTH + TILE - 1) // TILE
    for item in range(tl.program_id(0), work, tl.num_programs(0)):
        token, index = item // ACROSS, item % ACROSS * TILE + tl.arange(0, TILE)
        gate = tl.load(gate_up + token * 2 * WIDTH + index, mask=index < WIDTH, other=0.0).to(tl.float32)
        up = tl.load(gate_up + (token * 2 + 1) * WIDTH + index, mask=index < WIDTH, other=0.0).to(tl.float32)
        tl.store(out + token * WIDTH + index, (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty), index < WIDTH)
