"""Causal convolutions that keep their left context for each slot, so that a stream recomputes nothing."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.ops import Target
from npu_tts.ops.contract import Kernel

Block = Callable[[Tensor, Any], Tensor]  # (batch, channels, time) and the slots or a `Moment`, to the same layout


class StreamState:
    """The state of a streaming decoder, as tensors whose first dimension is the slot."""

    def __init__(self, target: Target, slots: int) -> None:
        self.target, self.slots = target, slots
        self.tensors: list[Tensor] = []

    def add(self, *shape: int) -> Tensor:
        self.tensors.append(self.target.zeros(self.slots, *shape))
        return self.tensors[-1]

    def blank(self) -> Tensor:
        """The snapshot of a slot that has had no input yet."""
        return self.target.zeros(sum(tensor.numel() for tensor in self.tensors) // self.slots)

    def snapshot(self, slot: Tensor) -> Tensor:
        """One slot's state as a flat tensor. `slot` is (1,)."""
        parts = [tensor.index_select(0, slot).flatten() for tensor in self.tensors]
        return torch.cat(parts) if parts else self.blank()

    def clear(self, slots: Tensor) -> None:
        for tensor in self.tensors:
            self.target.store(tensor.new_zeros(len(slots), *tensor.shape[1:]), tensor, slots)

    def restore(self, slots: Tensor, snapshot: Tensor) -> None:
        """Give each of `slots` the same state."""
        parts = snapshot.split([tensor.numel() // self.slots for tensor in self.tensors])
        for tensor, part in zip(self.tensors, parts, strict=True):
            self.target.store(part.view(tensor.shape[1:]).expand(len(slots), *tensor.shape[1:]), tensor, slots)


class History:
    """Keeps the last `steps` steps of each slot's signal, and puts them in front of the next chunk."""

    def __init__(self, state: StreamState, channels: int, steps: int) -> None:
        self._kept, self._store = state.add(channels, steps) if steps else None, state.target.store

    def __call__(self, x: Tensor, slots: Tensor) -> Tensor:
        if self._kept is not None:
            x = torch.cat([self._kept.index_select(0, slots), x], 2)
            self._store(x[:, :, -self._kept.shape[2] :], self._kept, slots)
        return x


class CausalConv:
    """weight is (out, in / groups, kernel), as in Conv1d."""

    def __init__(self, state: StreamState, weight: Tensor, bias: Tensor, dilation: int = 1, groups: int = 1) -> None:
        self._weight, self._bias = state.target.put(weight), state.target.put(bias)
        self._dilation, self._groups = dilation, groups
        self._history = History(state, weight.shape[1] * groups, (weight.shape[2] - 1) * dilation)

    def __call__(self, x: Tensor, slots: Tensor) -> Tensor:
        """(batch, in, time) to (batch, out, time)."""
        return F.conv1d(self._history(x, slots), self._weight, self._bias, dilation=self._dilation, groups=self._groups)


class CausalUpsample:
    """A causal ConvTranspose1d. weight is (in, out, kernel), and the stride divides the kernel.

    It runs as a plain convolution with one output channel per phase of the stride. That needs only past inputs as
    state, and computes no overlap that would be cut off.
    """

    def __init__(self, state: StreamState, weight: Tensor, bias: Tensor, stride: int) -> None:
        self._stride = stride
        taps = weight.unflatten(2, (-1, stride)).flip(2)  # (in, out, oldest tap first, phase)
        self._conv = CausalConv(state, taps.permute(1, 3, 0, 2).flatten(0, 1), bias.repeat_interleave(stride))

    def __call__(self, x: Tensor, slots: Tensor) -> Tensor:
        """(batch, in, time) to (batch, out, time * stride)."""
        return self._conv(x, slots).unflatten(1, (-1, self._stride)).transpose(2, 3).flatten(2)


def by_phase(weight: Tensor, stride: int) -> Tensor:
    """A ConvTranspose1d's weight as that of a causal Conv1d, with one set of output channels for each phase."""
    phases = F.pad(weight, (0, -weight.shape[2] % stride)).unflatten(2, (-1, stride)).flip(2)  # (in, out, tap, phase)
    return phases.permute(3, 1, 0, 2).flatten(0, 1)


def after_repeats(weight: Tensor, stride: int) -> Tensor:
    """The weight of the ConvTranspose1d that equals repeating each step `stride` times and then this causal Conv1d."""
    return F.pad(weight.flip(2).transpose(0, 1), (stride - 1, stride - 1)).unfold(2, stride, 1).sum(3)


def snake(target: Target, kernel: Kernel, frequency: Tensor, gain: Tensor) -> Block:
    """`kernel` is an implementation of the Snake operator. frequency and gain have a value for each channel."""
    frequency, gain = target.put(frequency.view(-1, 1)), target.put(gain.view(-1, 1))
    return lambda x, slots: kernel(x, frequency, gain)


def chain(*blocks: Block) -> Block:
    def run(x: Tensor, slots: Any) -> Tensor:
        for block in blocks:
            x = block(x, slots)
        return x

    return run
