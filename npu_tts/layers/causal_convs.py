"""A causal vocoder of Snake activations and convolutions, on signals of shape (batch, steps, channels).

Each convolution leaves its bias, and any residual sum, to the one kernel that prepares the next one's input. So CANN
casts no bias. All histories of a slot are in one tensor, which a call gathers once and writes back once.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts import ops
from npu_tts.layers.streaming import StreamState, by_phase
from npu_tts.ops.contract import Kernel, Operator

Pair = tuple[Tensor, Tensor]


class Signal(NamedTuple):
    """It stands for the sum of x, `skip` and the bias of the layer that made it."""

    x: Tensor
    skip: Tensor | None = None


Layer = Callable[[Signal], Signal]


class CausalConvs:
    """Build the layers in the order that they run, and then `close`. Call them between `begin` and `end`.

    A `snake` is its frequency and gain, and `affine` is a scale and a shift before it. All are by channel.
    """

    def __init__(self, state: StreamState, site: str) -> None:
        self._state, self._target, self._site, self._size = state, state.target, site, 0
        self.bias: Tensor | None = None  # on the host: what the last layer has left to the next

    def window(
        self, channels: int, span: int = 0, snake: Pair | None = None, affine: Pair | None = None
    ) -> Callable[[Signal], list[Tensor]]:
        """Completes a signal, and puts its last `span` steps in front. With a span, it also gives the plain one."""
        ones, zeros = torch.ones(channels), torch.zeros(channels)
        rows = zeros if self.bias is None else self.bias, *(affine or (ones, zeros)), *(snake or (zeros, zeros))
        table = self._target.put(torch.stack([row.flatten().float() for row in rows]))
        each, kernel = ops.Pointwise(table, bool(affine), bool(snake)), self._choose(ops.CONV_INPUT, channels=channels)
        place, self.bias = slice(self._size, self._size + span * channels), None
        self._size = place.stop

        def run(signal: Signal) -> list[Tensor]:
            history = (both[:, place].unflatten(1, (span, channels)) if span else None for both in self._history)
            return kernel(*signal, each, *history)

        return run

    def branch(
        self, weight: Tensor, bias: Tensor, dilation: int = 1, snake: Pair | None = None, affine: Pair | None = None
    ) -> Callable[[Signal], list[Tensor]]:
        """Gives a Conv1d's result, and with several taps also its input. It is depthwise if weight is (n, 1, taps)."""
        outputs, inputs, taps = weight.shape
        depthwise = inputs == 1 < outputs
        channels = outputs if depthwise else inputs
        window, self.bias = self.window(channels, (taps - 1) * dilation, snake, affine), bias
        if taps == 1 and not depthwise:
            matrix = self._target.put(weight[:, :, 0])
            return lambda signal: [F.linear(window(signal)[0], matrix)]
        sizes = {"channels": channels, "taps": taps} | ({} if depthwise else {"outputs": outputs})
        kernel = self._choose(ops.DEPTHWISE_CONV if depthwise else ops.CONV, **sizes)
        placed = self._target.put(weight[:, 0].T if depthwise else weight.transpose(1, 2))

        def run(signal: Signal) -> list[Tensor]:
            padded, plain = window(signal)
            return [kernel(padded, placed, dilation), plain]

        return run

    def conv(self, weight: Tensor, bias: Tensor, snake: Pair | None = None) -> Layer:
        branch = self.branch(weight, bias, snake=snake)
        return lambda signal: Signal(branch(signal)[0])

    def upsample(
        self, weight: Tensor, bias: Tensor, stride: int, snake: Pair | None = None, affine: Pair | None = None
    ) -> Layer:
        """A ConvTranspose1d whose stride divides its kernel. It computes one set of channels for each phase."""
        branch = self.branch(by_phase(weight, stride), bias, 1, snake, affine)
        return lambda signal: Signal(branch(signal)[0].reshape(len(signal.x), -1, len(bias)))

    def unit(self, snakes: tuple[Pair, Pair], convs: tuple[Pair, Pair], dilation: int) -> Layer:
        """A residual unit of two convolutions, each a weight and a bias, and each after a Snake."""
        first, second = self.branch(*convs[0], dilation, snakes[0]), self.conv(*convs[1], snakes[1])

        def run(signal: Signal) -> Signal:
            middle, plain = first(signal)
            del signal
            return Signal(second(Signal(middle)).x, plain)

        return run

    def close(self) -> None:
        self._histories = self._state.add(self._size)

    def begin(self, slots: Tensor) -> None:
        past = self._histories.index_select(0, slots)
        self._history: tuple[Tensor, ...] = past, torch.empty_like(past)

    def end(self, slots: Tensor) -> None:
        self._target.store(self._history[1], self._histories, slots)
        del self._history

    def _choose(self, operator: Operator, **sizes: int) -> Kernel:
        return self._target.choose(operator, self._site, None, **sizes)


def through(layers: list[Layer], x: Tensor) -> Signal:
    """It keeps no reference to a layer's input, so that the layer can free it early."""
    signals = [Signal(x)]
    for layer in layers:
        signals.append(layer(signals.pop()))
    return signals.pop()
