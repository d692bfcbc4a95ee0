"""Convolutions that look both ways, streamed exactly.

Each runs as a causal one, so its output is late by its reach. Delays add up to the vocoder's lookahead. Before a speech
and after it, a padded convolution sees zeros, so each one's input is masked by what sounded that long ago.
"""

from collections.abc import Callable
from functools import reduce
from operator import add

import torch.nn.functional as F
from torch import Tensor

from npu_tts.layers.streaming import CausalUpsample, History, StreamState, chain


class Moment:
    """One call: its slots, and which frames sound, from as far back as any layer is late."""

    def __init__(self, slots: Tensor, sounding: Tensor, frames: int) -> None:
        self.slots, self._frames, self._by_rate = slots, frames, {1: sounding}

    def mask(self, rate: int, delay: int) -> Tensor:
        """(batch, 1, frames * rate), for a signal that is `delay` of its own steps late."""
        if rate not in self._by_rate:
            self._by_rate[rate] = self._by_rate[1][..., None].expand(-1, -1, -1, rate).flatten(2)
        end = self._by_rate[rate].shape[2] - delay
        return self._by_rate[rate][:, :, end - self._frames * rate : end]


Late = Callable[[Tensor, Moment], Tensor]  # (batch, channels, time), to the same layout


class Timeline:
    """Hands out a vocoder's layers in the order that they run, and keeps count of their `rate` and `delay`."""

    def __init__(self, state: StreamState) -> None:
        self._state, self.delay, self.rate = state, 0, 1

    def padding(self, channels: int, reach: int) -> Late:
        """Stands for `reach` zeros on each side. Follow it with a convolution that pads nothing."""
        history, rate, delay = History(self._state, channels, 2 * reach), self.rate, self.delay
        self.delay += reach
        return lambda x, now: history(x * now.mask(rate, delay), now.slots)

    def upsample(self, weight: Tensor, bias: Tensor, stride: int) -> Late:
        """A ConvTranspose1d that gives `stride` steps for each. weight is (in, out, kernel)."""
        kernel, rate, delay = weight.shape[2], self.rate, self.delay
        causal = CausalUpsample(self._state, F.pad(weight, (0, -kernel % stride)), bias, stride)
        self.rate, self.delay = rate * stride, delay * stride + (kernel - stride) // 2
        return lambda x, now: causal(x * now.mask(rate, delay), now.slots)

    def wait(self, channels: int, steps: int) -> Late:
        """Only makes the signal later."""
        history = History(self._state, channels, steps)
        self.delay += steps
        return lambda x, now: history(x, now.slots)[:, :, : x.shape[2]]

    def fork(self, channels: int, *branches: Callable[[], Late]) -> Late:
        """The sum of branches that all take this signal, each of which gives `channels`.

        Each of `branches` builds one on this timeline. Those that look less far ahead wait for the latest.
        """
        start, built = (self.rate, self.delay), []
        for build in branches:
            self.rate, self.delay = start
            built.append((build(), self.rate, self.delay))
        if len({rate for _, rate, _ in built}) > 1:
            raise ValueError("The branches of a fork must end at one rate.")
        latest, joined = max(delay for _, _, delay in built), []
        for branch, _, self.delay in built:
            joined.append(branch if self.delay == latest else chain(branch, self.wait(channels, latest - self.delay)))
        return lambda x, now: reduce(add, (branch(x, now) for branch in joined))

    def close(self, channels: int, multiple: int = 1) -> Late:
        """The last layer. It rounds the delay up to a `multiple` of whole frames, which `lookahead` then counts."""
        last = self.wait(channels, -self.delay % (self.rate * multiple))
        self.lookahead = self.delay // self.rate
        self._sounded = History(self._state, 1, self.lookahead)
        return last

    def moment(self, slots: Tensor, sounding: Tensor) -> Moment:
        """Once for each call. sounding (batch, frames) is 1 within the speech, and 0 before and after it."""
        return Moment(slots, self._sounded(sounding[:, None], slots), sounding.shape[1])


def whole_padding(channels: int, reach: int) -> Callable[[Tensor, object], Tensor]:
    """In the place of `Timeline.padding`, for a signal that is there whole."""
    return lambda x, now: F.pad(x, (reach, reach))
