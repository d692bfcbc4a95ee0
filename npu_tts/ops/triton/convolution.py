"""The steps before and after the matmuls of a streamed convolution, with channels last."""

# Triton reads a kernel's annotations, and its pointers have none.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="import-not-found"
import triton
import triton.language as tl


@triton.jit
def _store_steps(place, value, at, steps, stride, channel, CHANNELS: tl.constexpr):
    """Row i of `value` is step at[i] of `place`, which has `steps` of them. Rows outside it are left out."""
    inside = (at[:, None] >= 0) & (at[:, None] < steps) & (channel[None, :] < CHANNELS)
    tl.store(place + at[:, None] * stride + channel[None, :], value.to(place.dtype.element_ty), mask=inside)


@triton.jit
def _load_steps(place, at, steps, channel, CHANNELS: tl.constexpr):
    """Steps `at` of `place`, which has `steps` of them, in fp32. Those outside it are 0."""
    inside = (at[:, None] >= 0) & (at[:, None] < steps) & (channel[None, :] < CHANNELS)
    return tl.load(place + at[:, None] * CHANNELS + channel[None, :], mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _by_channel(table, row, channel, CHANNELS: tl.constexpr):
    return tl.load(table + row * CHANNELS + channel, mask=channel < CHANNELS, other=0.0).to(tl.float32)[None, :]


@triton.jit(
    do_not_specialize=["work", "mask_stride", "past_stride", "kept_stride", "steps", "span", "taps", "dilation", "lag"]
)
def unfold(
    work, x, mask, past, kept, snake, columns, late, mask_stride, past_stride, kept_stride, steps, span, taps, dilation,
    lag, slope, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """An item is a tile of one row's window. It is read once, and written to each place that it goes to."""
    tiles, channel = tl.cdiv(span + steps, ROWS), tl.arange(0, TILE)
    for item in range(tl.program_id(0), work, tl.num_programs(0)):
        row, at = tl.cast(item // tiles, tl.int64), item % tiles * ROWS + tl.arange(0, ROWS)
        step = at - span
        value = _load_steps(past + row * past_stride, at, span, channel, CHANNELS)
        fresh = _load_steps(x + row * steps * CHANNELS, step, steps, channel, CHANNELS)
        sounds = tl.load(mask + row * mask_stride + step, mask=(step >= 0) & (step < steps), other=0.0).to(tl.float32)
        value += fresh * sounds[:, None]

        _store_steps(kept + row * kept_stride, value, at - steps, span, CHANNELS, channel, CHANNELS)
        if late is not None:
            _store_steps(late + row * steps * CHANNELS, value, step + lag, steps, CHANNELS, channel, CHANNELS)
        value = tl.where(value > 0, value, value * slope)
        if snake is not None:
            wave = tl.sin(value * _by_channel(snake, 0, channel, WIDTH))
            value += wave * wave * _by_channel(snake, 1, channel, WIDTH)
        for tap in range(taps):
            place = columns + (row * steps * taps + tap) * WIDTH
            _store_steps(place, value, at - tap * dilation, steps, taps * WIDTH, channel, WIDTH)


@triton.jit(do_not_specialize=["work", "stride", "steps", "span"])
def conv_input(
    work, x, skip, table, past, kept, window, total, stride, steps, span,
    CHANNELS: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """An item is a tile of one row's window."""
    tiles, channel = tl.cdiv(span + steps, ROWS), tl.arange(0, TILE)
    for item in range(tl.program_id(0), work, tl.num_programs(0)):
        row, at = tl.cast(item // tiles, tl.int64), item % tiles * ROWS + tl.arange(0, ROWS)
        signal = row * steps * CHANNELS
        value = _load_steps(x + signal, at - span, steps, channel, CHANNELS) + _by_channel(table, 0, channel, CHANNELS)
        if skip is not None:
            value += _load_steps(skip + signal, at - span, steps, channel, CHANNELS)
        if total is not None:
            _store_steps(total + signal, value, at - span, steps, CHANNELS, channel, CHANNELS)
        value = value * _by_channel(table, 1, channel, CHANNELS) + _by_channel(table, 2, channel, CHANNELS)
        wave = tl.sin(value * _by_channel(table, 3, channel, CHANNELS))
        value += wave * wave * _by_channel(table, 4, channel, CHANNELS)
        if past is not None:
            old = _load_steps(past + row * stride, at, span, channel, CHANNELS)
            value = tl.where(at.to(tl.float32)[:, None] < span + 0.0, old, value)
            _store_steps(kept + row * stride, value, at - steps, span, CHANNELS, channel, CHANNELS)
        _store_steps(window + row * (span + steps) * CHANNELS, value, at, span + steps, CHANNELS, channel, CHANNELS)


@triton.jit(do_not_specialize=["work", "steps", "taps", "dilation"])
def depthwise_conv(
    work, window, weight, out, steps, taps, dilation, CHANNELS: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr
):
    """An item is a tile of one row's result."""
    tiles, channel, length = tl.cdiv(steps, ROWS), tl.arange(0, TILE), steps + (taps - 1) * dilation
    for item in range(tl.program_id(0), work, tl.num_programs(0)):
        row, at = tl.cast(item // tiles, tl.int64), item % tiles * ROWS + tl.arange(0, ROWS)
        value = tl.zeros((ROWS, TILE), tl.float32)
        for tap in range(taps):
            read = _load_steps(window + (row * length + tap * dilation) * CHANNELS, at, steps, channel, CHANNELS)
            value += read * _by_channel(weight, tap, channel, CHANNELS)
        _store_steps(out + row * steps * CHANNELS, value, at, steps, CHANNELS, channel, CHANNELS)


@triton.jit(do_not_specialize=["work", "stride", "steps"])
def gated_tanh(work, x, bias, out, stride, steps, WIDTH: tl.constexpr, TILE: tl.constexpr, ROWS: tl.constexpr):
    """An item is a tile of one row's steps."""
    tiles, channel = tl.cdiv(steps, ROWS), tl.arange(0, TILE)
    for item in range(tl.program_id(0), work, tl.num_programs(0)):
        row, step = item // tiles, item % tiles * ROWS + tl.arange(0, ROWS)
        present = (step[:, None] < steps) & (channel[None, :] < WIDTH)
        given, added = x + (row * steps + step[:, None]) * 2 * WIDTH + channel[None, :], bias + row * stride + channel
        signal = tl.load(given, mask=present, other=0.0).to(tl.float32)
        signal += tl.load(added, mask=channel < WIDTH, other=0.0).to(tl.float32)[None, :]
        gate = tl.load(given + WIDTH, mask=present, other=0.0).to(tl.float32)
        gate += tl.load(added + WIDTH, mask=channel < WIDTH, other=0.0).to(tl.float32)[None, :]
        result = (2 * tl.sigmoid(2 * signal) - 1) * tl.sigmoid(gate)  # Triton has no tanh that both vendors share
        place = out + (row * steps + step[:, None]) * WIDTH + channel[None, :]
        tl.store(place, result.to(out.dtype.element_ty), mask=present)
