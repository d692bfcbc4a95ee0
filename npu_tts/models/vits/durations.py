"""The stochastic duration predictor, run backwards: noise goes through spline flows and becomes log durations."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts import ops
from npu_tts.layers.linear import Linear
from npu_tts.models.vits.encoder import EPS, taps
from npu_tts.models.vits.weights import VitsWeights

_SITE = "duration predictor"
_SPLINES = (7, 5, 3)  # in the order that they run. Flow 1 is skipped: it changes only the channel that is discarded
_BOUND = 5.0  # a spline covers -5 to 5, and leaves any other value as it is
_MINIMUM = 1e-3  # of a bin's share of the width and of the height, and of a slope


class _SeparableConvs:
    """Residual layers of a dilated convolution for each channel, then one across channels."""

    def __init__(self, target: ops.Target, read: VitsWeights, name: str) -> None:
        self._layers = []
        for number, layer in enumerate(read.numbered(f"{name}.convs_sep")):
            weight, bias = read.conv(layer)
            norms = [[target.put(read(f"{name}.norms_{n}.{number}.{p}")) for p in ("gamma", "beta")] for n in (1, 2)]
            across = read.linear(target, _SITE, f"{name}.convs_1x1.{number}")
            self._layers.append((target.put(weight[:, 0].T), target.put(bias), read.dilations[layer], across, norms))

    def __call__(self, x: Tensor, mask: Tensor) -> Tensor:
        for weight, bias, dilation, across, (first, second) in self._layers:
            y = (taps(x * mask, len(weight), dilation) * weight).sum(2) + bias
            y = across(F.gelu(F.layer_norm(y, bias.shape, first[0], first[1], EPS)))
            x = x + F.gelu(F.layer_norm(y, bias.shape, second[0], second[1], EPS))
        return x


class _Spline:
    """Inverts a monotonic rational-quadratic spline (Durkan and others, Neural Spline Flows, 2019) of one channel.

    The other channel and the text set its knots. Every bin is solved, and the widths below the value are added up.
    That takes no search and no gather, and no shape depends on data.
    """

    def __init__(self, target: ops.Target, read: VitsWeights, name: str) -> None:
        self._lift = [target.put(tensor.flatten()) for tensor in read.conv(f"{name}.pre")]
        self._convs = _SeparableConvs(target, read, f"{name}.convs")
        weight, bias = read.conv(f"{name}.proj")
        bins, weight = (len(bias) + 1) // 3, weight[:, :, 0]
        scale = weight.shape[1] ** -0.5
        self._shares = Linear(target, _SITE, weight[: 2 * bins] * scale, bias=bias[: 2 * bins] * scale)
        outermost = math.log(math.expm1(1 - _MINIMUM))  # gives the two end knots a slope of 1
        slopes = F.pad(weight[2 * bins :], (0, 0, 1, 1)), F.pad(bias[2 * bins :], (1, 1), value=outermost)
        self._slopes = Linear(target, _SITE, slopes[0], bias=slopes[1])
        self._bins = bins

    def __call__(self, y: Tensor, other: Tensor, text: Tensor, mask: Tensor) -> Tensor:
        """`y` and `other` are (batch, steps, 1)."""
        h, bins = self._convs(torch.addcmul(text + self._lift[1], other, self._lift[0]), mask), self._bins
        sizes = 2 * _BOUND * (_MINIMUM + (1 - _MINIMUM * bins) * self._shares(h).unflatten(2, (2, bins)).softmax(3))
        (width, height), bottom = sizes.unbind(2), sizes[:, :, 1].cumsum(2) - sizes[:, :, 1] - _BOUND
        slopes = F.softplus(self._slopes(h)) + _MINIMUM
        left, right, mean = slopes[:, :, :-1], slopes[:, :, 1:], height / width

        # The share of each bin's width that lies below y: all of it for the bins before y's own, and none after.
        risen = ((y - bottom) / height).clamp(0, 1)
        bend = risen * (left + right - 2 * mean)
        a, b, c = mean - left + bend, left - bend, mean * risen
        share = 2 * c / (b + (b * b + 4 * a * c).clamp(min=0).sqrt())
        share = torch.where(risen < 1, share, risen)
        return (share * width).sum(2, keepdim=True) - _BOUND + (y - y.clamp(-_BOUND, _BOUND))


class DurationPredictor:
    def __init__(self, target: ops.Target, read: VitsWeights) -> None:
        weight, bias = read.conv("dp.pre")
        self._pre, self._speakers = (
            Linear(target, _SITE, weight[:, :, 0]),
            target.put(bias + read.by_speaker("dp.cond")),
        )
        self._convs, self._proj = _SeparableConvs(target, read, "dp.convs"), read.linear(target, _SITE, "dp.proj")
        self._splines = [_Spline(target, read, f"dp.flows.{number}") for number in _SPLINES]
        self._shift, self._scale = float(read("dp.flows.0.m")[0]), math.exp(-float(read("dp.flows.0.logs")[0]))

    def __call__(self, states: Tensor, mask: Tensor, speakers: Tensor, noise: Tensor) -> Tensor:
        """speakers (batch,), and scaled noise (batch, steps, 2). Returns log durations (batch, steps)."""
        text = self._proj(self._convs(self._pre(states) + self._speakers.index_select(0, speakers)[:, None], mask))
        first, second = noise.chunk(2, 2)
        for spline in self._splines:  # the channels change places before each flow
            first, second = second, spline(first, second, text, mask)
        return (second[:, :, 0] - self._shift) * self._scale
