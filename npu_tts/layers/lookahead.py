"""Streams convolutions that are padded on both sides, with exactly the result of the whole signal.

Each runs as a causal convolution, so its output is delayed by its reach, which is the padding on one side. The sum of
these delays is the vocoder's lookahead. A padded convolution must see zeros before and after a speech. So each layer
multiplies its input by a mask of the speech that has the same delay as that input.
"""

from collections.abc import Callable
from functools import reduce
from operator import add

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.layers.streaming import CausalUpsample, History, StreamState, chain


class Moment:
    """What the layers need to know about one call: its slots, and which of the recent frames are within the speech."""

    def __init__(self, slots: Tensor, sounding: Tensor, frames: int) -> None:
        self.slots, self._frames, self._by_rate = slots, frames, {(1, False): sounding}

    def mask(self, rate: int, delay: int, early: bool = False) -> Tensor:
        """The mask, (batch, 1, frames * rate), for a signal that is delayed by `delay` of its own steps.

        An `early` signal has one more step, before the speech. Its delay must be at least 1.
        """
        whole = self._whole(rate, early)
        end = whole.shape[2] - delay
        return whole[:, :, end - self._frames * rate : end]

    def _whole(self, rate: int, early: bool) -> Tensor:
        if (rate, early) not in self._by_rate:
            if early:
                made = torch.maximum(plain := self._whole(rate, False), F.pad(plain[:, :, 1:], (0, 1)))
            else:
                made = self._by_rate[1, False][..., None].expand(-1, -1, -1, rate).flatten(2)
            self._by_rate[rate, early] = made
        return self._by_rate[rate, early]


Late = Callable[[Tensor, Moment], Tensor]  # a layer with a delay. Its input and output are (batch, channels, time)


class Timeline:
    """Builds a vocoder's layers in the order in which they run. It tracks the signal's `rate` and `delay`."""

    def __init__(self, state: StreamState) -> None:
        self._state, self.delay, self.rate = state, 0, 1

    def padding(self, channels: int, reach: int) -> Late:
        """Replaces padding of `reach` zeros on each side. Follow it with a convolution that has no padding."""
        history, rate, delay = History(self._state, channels, 2 * reach), self.rate, self.delay
        self.delay += reach
        return lambda x, now: history(x * now.mask(rate, delay), now.slots)

    def upsample(self, weight: Tensor, bias: Tensor, stride: int) -> Late:
        """A ConvTranspose1d that gives `stride` output steps for each input step. weight is (in, out, kernel)."""
        kernel, rate, delay = weight.shape[2], self.rate, self.delay
        causal = CausalUpsample(self._state, F.pad(weight, (0, -kernel % stride)), bias, stride)
        self.rate, self.delay = rate * stride, delay * stride + (kernel - stride) // 2
        return lambda x, now: causal(x * now.mask(rate, delay), now.slots)

    def wait(self, channels: int, steps: int) -> Late:
        """A layer that only delays the signal."""
        history = History(self._state, channels, steps)
        self.delay += steps
        return lambda x, now: history(x, now.slots)[:, :, : x.shape[2]]

    def fork(self, channels: int, *branches: Callable[[], Late]) -> Late:
        """A layer that sums several branches. They all read this signal, and each gives `channels` channels.

        Each of `branches` is a function that builds one branch on this timeline. A branch with less delay than another
        is delayed to match it.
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
        """The last layer. It rounds the delay up to a `multiple` of whole frames, and stores that in `lookahead`."""
        last = self.wait(channels, -self.delay % (self.rate * multiple))
        self.lookahead = self.delay // self.rate
        self._sounded = History(self._state, 1, self.lookahead)
        return last

    def moment(self, slots: Tensor, sounding: Tensor) -> Moment:
        """Call this once for each chunk. sounding is (batch, frames): 1 within the speech, and 0 outside it."""
        return Moment(slots, self._sounded(sounding[:, None], slots), sounding.shape[1])


def whole_padding(channels: int, reach: int) -> Callable[[Tensor, object], Tensor]:
    """Use this instead of `Timeline.padding` for a signal that is not streamed."""
    return lambda x, now: F.pad(x, (reach, reach))
