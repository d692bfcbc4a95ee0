"""HiFi-GAN's generator, which streams."""

from functools import partial

import torch
from torch import Tensor

from npu_tts.layers.lookahead import Late, Moment
from npu_tts.layers.matmul_convs import MatmulTimeline, reach
from npu_tts.layers.streaming import StreamState, chain
from npu_tts.models.vits.weights import VitsWeights

_SLOPE, _LAST_SLOPE = 0.1, 0.01


class HifiGan:
    """Its audio is delayed by `lookahead` input steps, which is rounded up to a multiple of `multiple`."""

    def __init__(self, state: StreamState, read: VitsWeights, multiple: int = 1) -> None:
        self._timeline = timeline = MatmulTimeline(state, "vocoder")
        weight, bias = read.conv("dec.conv_pre")
        self._pre, self._dtype = timeline.conv(weight, None), state.target.dtype
        self._biases = state.target.put(bias + read.by_speaker("dec.cond"))

        ups, blocks = read.numbered("dec.ups"), read.numbered("dec.resblocks")
        each, layers = len(blocks) // len(ups), []
        for number, name in enumerate(ups):
            # `fork` sums its blocks. Leaky ReLU commutes with a scale, so the next weight is divided to get their mean.
            weight, bias = read.conv(name)
            layers.append(timeline.upsample(weight / (each if number else 1), bias, read.strides[name], _SLOPE))
            branches = (partial(self._block, read, block) for block in blocks[number * each :][:each])
            layers.append(timeline.fork(len(bias), *branches))
        layers += (
            timeline.conv(read("dec.conv_post.weight") / each, None, slope=_LAST_SLOPE),
            timeline.close(1, multiple),
        )
        self._wave, self.lookahead, self.step_samples = chain(*layers), timeline.lookahead, timeline.rate

    def __call__(self, slots: Tensor, latents: Tensor, audible: Tensor, speakers: Tensor) -> Tensor:
        """latents (batch, steps, channels) and audible (batch, steps), to samples (batch, steps * step_samples)."""

        def layers(x: Tensor, now: Moment) -> Tensor:
            return self._wave(self._pre(x, now) + self._biases.index_select(0, speakers)[:, None], now)

        now = self._timeline.moment(slots, audible.to(self._dtype))
        return torch.tanh(self._timeline.run(layers, latents.to(self._dtype), now)[:, :, 0].float())

    def _block(self, read: VitsWeights, name: str) -> Late:
        """Each unit of ResBlock2 has one convolution, and each unit of ResBlock1 has two."""
        pairs = zip(read.numbered(f"{name}.convs1"), read.numbered(f"{name}.convs2"), strict=True)
        return chain(*(self._unit(read, *convs) for convs in (*zip(read.numbered(f"{name}.convs")), *pairs)))

    def _unit(self, read: VitsWeights, *names: str) -> Late:
        convs = [(*read.conv(name), read.dilations[name]) for name in names]
        lag = sum(reach(weight, dilation) for weight, _, dilation in convs)
        first = self._timeline.branch(*convs[0], _SLOPE, lag)
        rest = chain(*(self._timeline.conv(*conv, _SLOPE) for conv in convs[1:]))

        def run(x: Tensor, now: Moment) -> Tensor:
            y, late = first(x, now)
            return rest(y, now).add_(late)

        return run
