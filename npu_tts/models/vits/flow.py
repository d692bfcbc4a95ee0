"""The flow from the prior to the vocoder's latents. It runs in reverse, and it streams.

Each coupling layer passes half of the channels through a WaveNet, and subtracts the result from the other half.
"""

import torch
from torch import Tensor

from npu_tts import ops
from npu_tts.layers.linear import Linear
from npu_tts.layers.lookahead import Moment
from npu_tts.layers.matmul_convs import MatmulTimeline, reach
from npu_tts.layers.streaming import StreamState
from npu_tts.models.vits.weights import VitsWeights

_SITE = "flow"
_COUPLINGS = (6, 4, 2, 0)  # in the order that they run. The odd layers flip the channels, and are folded in


class _Coupling:
    """The WaveNet's state and the latents are concatenated into one signal, so one `unfold` delays both.

    Its skip connections and the projection after them are linear. So each layer's one matmul updates the state and
    subtracts that layer's share from the latents.
    """

    def __init__(self, target: ops.Target, timeline: MatmulTimeline, read: VitsWeights, name: str, order: Tensor):
        """`order` gives the place in the signal of each channel, as this coupling counts them."""
        given, moved = order.chunk(2)
        (pre, pre_bias), (post, post_bias) = read.conv(f"{name}.pre"), read.conv(f"{name}.post")
        self._width = width = len(pre)
        lifted = pre.new_zeros(width, len(order)).index_copy(1, given, pre[:, :, 0])
        self._pre, self._gate = (
            Linear(target, _SITE, lifted, bias=pre_bias),
            target.choose(ops.GATED_TANH, _SITE, width=width),
        )

        layers, self._layers, biases = read.numbered(f"{name}.enc.in_layers"), [], []
        for layer in layers:
            (weight, bias), dilation = read.conv(layer), read.dilations[layer]
            conv = timeline.branch(weight, None, dilation, lag=reach(weight, dilation), carried=len(order))
            biases.append(bias)
            out, out_bias = read.conv(layer.replace("in_layers", "res_skip_layers"))
            both = torch.cat([out[:, :, 0], out_bias[:, None]], 1)  # the bias as a last column
            update = both.new_zeros(width + len(order), width + 1)
            update[: len(both) - width], update[width + moved] = both[:-width], -post[:, :, 0] @ both[-width:]
            if layer == layers[-1]:
                update[width + moved, -1] -= post_bias
            self._layers.append((conv, Linear(target, _SITE, update[:, :-1], bias=update[:, -1])))
        self._biases = target.put(torch.cat(biases) + read.by_speaker(f"{name}.enc.cond_layer"))

    def __call__(self, latents: Tensor, now: Moment, speakers: Tensor) -> Tensor:
        x, biases = torch.cat([self._pre(latents), latents], 2), self._biases.index_select(0, speakers)
        for (conv, update), bias in zip(self._layers, biases.chunk(len(self._layers), 1), strict=True):
            wide, x = conv(x, now)
            x = update(self._gate(wide, bias)).add_(x)
        return x[:, :, self._width :].contiguous()


class Flow:
    """Its output is delayed by `lookahead` steps, which is rounded up to a multiple of `multiple`."""

    def __init__(self, state: StreamState, read: VitsWeights, multiple: int = 1) -> None:
        self._timeline = timeline = MatmulTimeline(state, _SITE)
        self.channels, self._dtype = 2 * len(read.arrays["flow.flows.0.post.bias"]), state.target.dtype
        order, self._couplings = torch.arange(self.channels), []
        for number in _COUPLINGS:
            order = order.flip(0)
            self._couplings.append(_Coupling(state.target, timeline, read, f"flow.flows.{number}", order))
        self._last, self.lookahead = timeline.close(self.channels, multiple), timeline.lookahead

    def __call__(self, slots: Tensor, prior: Tensor, audible: Tensor, speakers: Tensor) -> tuple[Tensor, Tensor]:
        """prior (batch, steps, channels), and audible (batch, steps), which is 1 within the speech and else 0.

        Returns the latents, and which of them are audible, (batch, steps, 1).
        """

        def layers(x: Tensor, now: Moment) -> Tensor:
            for coupling in self._couplings:
                x = coupling(x, now, speakers)
            return self._last(x, now)

        now = self._timeline.moment(slots, audible.to(self._dtype))
        return self._timeline.run(layers, prior.to(self._dtype), now), now.mask(1, self.lookahead).mT
