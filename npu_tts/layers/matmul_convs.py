"""Streamed convolutions as matmuls, on signals of shape (batch, steps, channels).

CANN runs one convolution as five kernels, and converts the layout of its whole weight at every call. Here it is two
kernels: `unfold` and a matmul. `unfold` also applies the mask and the activation, and saves the history. All histories
of a slot are in one tensor, which a call gathers once and writes back once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_tts import ops
from npu_tts.layers.linear import Linear
from npu_tts.layers.lookahead import Late, Moment, Timeline
from npu_tts.layers.streaming import StreamState, by_phase

Branch = Callable[[Tensor, Moment], list[Tensor]]  # gives a convolution's result, and its input if that was asked for


class MatmulTimeline(Timeline):
    """Build the layers in the order that they run, `close` the timeline, and then call them through `run`."""

    def __init__(self, state: StreamState, site: str) -> None:
        super().__init__(state)
        self._target, self._site, self._size = state.target, site, 0
        self.early = False  # whether the signal has one more step, before the speech

    def branch(
        self,
        weight: Tensor,
        bias: Tensor | None,
        dilation: int = 1,
        slope: float = 1.0,
        lag: int | None = None,
        carried: int = 0,
        snake: Tensor | None = None,
        ahead: int | None = None,
    ) -> Branch:
        """A leaky ReLU with `slope` and any Snake, then a padded Conv1d. weight is (out, in, kernel).

        It looks `ahead` by that many steps: 0 if it is causal, and by default as far as it looks back. `snake` is the
        frequency and the gain, (2, in). With a `lag`, it also returns its input delayed by that many steps, for a
        residual sum. The input may have `carried` more channels, which the convolution does not read.
        """
        if (lag or 0) > (weight.shape[2] - 1) * dilation or (ahead is None and not weight.shape[2] % 2):
            raise ValueError("A streamed convolution needs an odd kernel, and a lag of at most twice its reach.")
        table = None if snake is None else self._target.put(snake)
        taps = ops.Taps(weight.shape[2], dilation, weight.shape[1], slope, lag, table)
        branch = self._causal(weight, bias, taps, carried)
        self.delay += reach(weight, dilation) if ahead is None else ahead
        return branch

    def conv(self, weight: Tensor, bias: Tensor | None, dilation: int = 1, slope: float = 1.0, **more: Any) -> Late:
        branch = self.branch(weight, bias, dilation, slope, **more)
        return lambda x, now: branch(x, now)[0]

    def upsample(self, weight: Tensor, bias: Tensor, stride: int, slope: float = 1.0, causal: bool = False) -> Late:
        """It computes one set of channels for each phase of the stride. With channels last, a view interleaves them."""
        phases = by_phase(weight, stride)
        branch = self._causal(phases, bias.repeat(stride), ops.Taps(phases.shape[2], 1, len(weight), slope))
        self.rate, self.delay = self.rate * stride, self.delay * stride + (not causal) * (weight.shape[2] - stride) // 2
        return lambda x, now: branch(x, now)[0].view(len(x), -1, len(bias))

    def reflect(self, channels: int) -> Late:
        """ReflectionPad1d((1, 0)): the signal's second step also comes before its first."""
        unfold = self._unfold(channels, 2, ops.Taps(2, 2, channels))
        self.early, self.delay = True, self.delay + 2
        rate, delay = self.rate, self.delay

        def run(x: Tensor, now: Moment) -> Tensor:
            own, later = unfold(x, now)[0].unbind(2)
            return torch.lerp(later, own, now.mask(rate, delay).mT)

        return run

    def wait(self, channels: int, steps: int) -> Late:
        if not steps:
            return lambda x, now: x
        unfold = self._unfold(channels, steps, ops.Taps(1, 1, channels))
        self.delay += steps
        return lambda x, now: unfold(x, now)[0][:, :, 0]

    def close(self, channels: int, multiple: int = 1) -> Late:
        last = super().close(channels, multiple)
        self._histories = self._state.add(self._size)
        return last

    def run(self, layers: Late, x: Tensor, now: Moment) -> Tensor:
        self._past = self._histories.index_select(0, now.slots)
        self._kept = torch.empty_like(self._past)
        x = layers(x, now)
        self._target.store(self._kept, self._histories, now.slots)
        del self._past, self._kept
        return x

    def _unfold(self, channels: int, span: int, taps: ops.Taps) -> Branch:
        kernel = self._target.choose(ops.UNFOLD, self._site, channels=channels, width=taps.width)
        place, timing = slice(self._size, self._size + span * channels), (self.rate, self.delay, self.early)
        self._size = place.stop

        def run(x: Tensor, now: Moment) -> list[Tensor]:
            past, kept = (both[:, place].unflatten(1, (span, channels)) for both in (self._past, self._kept))
            return kernel(x, now.mask(*timing)[:, 0], past, kept, taps)

        return run

    def _causal(self, weight: Tensor, bias: Tensor | None, taps: ops.Taps, carried: int = 0) -> Branch:
        unfold = self._unfold(taps.width + carried, (taps.kernel - 1) * taps.dilation, taps)
        product = _product(self._target, self._site, weight, bias, taps.dilation, min(256, 32 * self.rate))

        def run(x: Tensor, now: Moment) -> list[Tensor]:
            columns, *late = unfold(x, now)
            return [product(columns), *late]

        return run


def reach(weight: Tensor, dilation: int = 1) -> int:
    """How many steps a convolution looks ahead."""
    return (weight.shape[2] - 1) // 2 * dilation


def _product(
    target: ops.Target, site: str, weight: Tensor, bias: Tensor | None, dilation: int, usual_steps: int
) -> Callable[[Tensor], Tensor]:
    """Return a function that turns the columns of `unfold` into the result of the convolution."""
    on_cpu = target.hardware == "cpu" and target.dtype == torch.float32 and target.fused
    if not (on_cpu and torch.backends.mkldnn.is_available()):
        linear = Linear(target, site, weight.transpose(1, 2).flatten(1), bias=bias)
        return lambda columns: linear(columns.flatten(2).contiguous())

    # Copying the columns would take the CPU as long as multiplying them, so oneDNN reads their window directly.
    geometry, span = ([0, 0], [1, 1], [1, dilation], 1), (weight.shape[2] - 1) * dilation
    # oneDNN chooses the weight's layout for this shape. It repacks the weight at each call that needs another layout.
    usual = [1, weight.shape[1], 1, usual_steps + span]
    packed = torch.ops.mkldnn._reorder_convolution_weight(weight[:, :, None].contiguous(), *geometry, usual)
    added = None if bias is None else target.put(bias)
    target.note("weights", site, "packed for oneDNN")

    def convolve(columns: Tensor) -> Tensor:
        batch, steps, _, width = columns.shape
        size = (steps + span) * width
        window = columns.as_strided((batch, width, 1, steps + span), (size, 1, size, width))
        return torch.ops.mkldnn._convolution_pointwise(window, packed, added, *geometry, "none", [], "")[:, :, 0].mT

    return convolve
