"""Convolutions that look both ways, streamed exactly.

Each runs as a causal one, so its output is late by its reach. Delays add up to the vocoder's lookahead. Before a speech
and after it, a padded convolution sees zeros, so each one's input is masked by what sounded that long ago.
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from npu_tts.layers.streaming import CausalUpsample, History, StreamState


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
    """Hands out a vocoder's layers in the order that they run, and keeps count of the delay."""

    def __init__(self, state: StreamState) -> None:
        self._state, self._delay, self.rate = state, 0, 1

    def padding(self, channels: int, reach: int) -> Late:
        """Stands for `reach` zeros on each side. Follow it with a convolution that pads nothing."""
        history, rate, delay = History(self._state, channels, 2 * reach), self.rate, self._delay
        self._delay += reach
        return lambda x, now: history(x * now.mask(rate, delay), now.slots)

    def upsample(self, weight: Tensor, bias: Tensor, stride: int) -> Late:
        """A ConvTranspose1d that gives `stride` steps for each. weight is (in, out, kernel)."""
        kernel, rate, delay = weight.shape[2], self.rate, self._delay
        causal = CausalUpsample(self._state, F.pad(weight, (0, -kernel % stride)), bias, stride)
        self.rate, self._delay = rate * stride, delay * stride + (kernel - stride) // 2
        return lambda x, now: causal(x * now.mask(rate, delay), now.slots)

    def close(self, channels: int) -> Late:
        """The last layer. It rounds the delay up to whole frames, which `lookahead` then holds."""
        extra = -self._delay % self.rate
        self.lookahead = (self._delay + extra) // self.rate
        self._sounded, history = History(self._state, 1, self.lookahead), History(self._state, channels, extra)
        return lambda x, now: history(x, now.slots)[:, :, : x.shape[2]]

    def moment(self, slots: Tensor, sounding: Tensor) -> Moment:
        """Once for each call. sounding (batch, frames) is 1 within the speech, and 0 before and after it."""
        return Moment(slots, self._sounded(sounding[:, None], slots), sounding.shape[1])


def whole_padding(channels: int, reach: int) -> Callable[[Tensor, object], Tensor]:
    """In the place of `Timeline.padding`, for a signal that is there whole."""
    return lambda x, now: F.pad(x, (reach, reach))
