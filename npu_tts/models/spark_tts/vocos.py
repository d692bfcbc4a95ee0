"""BiCodec's ConvNeXt stacks. The vocoder streams them on the device, and the clip encoder runs them whole."""

from collections.abc import Callable, Sequence
from itertools import repeat

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.layers.streaming import Block
from npu_tts.models.checkpoint import Pair, Read, pair
from npu_tts.models.spark_tts.config import REACH, STAGE_LAYERS, Net
from npu_tts.ops import Target

_EPS = 1e-6
Padding = Callable[[int, int], Block]  # given the channels and the reach


def norms_of(name: str, layers: int) -> list[str]:
    """Return the names of the norms that a voice can condition, in the order that they run."""
    return [f"{name}.norm", *(f"{name}.convnext.{i}.norm" for i in range(layers))]


class Vocos:
    """`gain` scales the input. A `conditioned` stack gets each norm's scale and shift with every call."""

    def __init__(
        self,
        target: Target,
        read: Read,
        name: str,
        layers: int,
        padding: Padding,
        gain: float = 1.0,
        conditioned: bool = False,
    ) -> None:
        def put(weight: Tensor, bias: Tensor) -> Pair:
            return target.put(weight), target.put(bias)

        weight, bias = pair(read, f"{name}.embed")
        self._embed, self._pad, width = put(weight * gain, bias), padding(weight.shape[1], REACH), len(weight)
        self._norms = [(None, None) if conditioned else put(*pair(read, norm)) for norm in norms_of(name, layers)]
        self._last = put(*pair(read, f"{name}.final_layer_norm"))
        self._blocks = []
        for block in (f"{name}.convnext.{i}" for i in range(layers)):
            gamma, (weight, bias) = read(f"{block}.gamma"), pair(read, f"{block}.pwconv2")
            depthwise, widen = (put(*pair(read, f"{block}.{part}")) for part in ("dwconv", "pwconv1"))
            self._blocks.append((padding(width, REACH), depthwise, widen, put(weight * gamma[:, None], bias * gamma)))

    def __call__(self, x: Tensor, now: object, conditions: Sequence[Sequence[Tensor]] = ()) -> Tensor:
        """(batch, channels, time) in and out. A condition is a scale and a shift, each (batch, 1, channels)."""
        norms = zip(self._norms, conditions or repeat(()), strict=False)
        x = _norm(F.conv1d(self._pad(x, now), *self._embed), *next(norms)).transpose(1, 2)
        for (pad, depthwise, widen, narrow), norm in zip(self._blocks, norms, strict=True):
            x = pad(x, now)
            branch = _norm(F.conv1d(x, *depthwise, groups=x.shape[1]), *norm)
            x = x[:, :, REACH:-REACH] + F.linear(F.gelu(F.linear(branch, *widen)), *narrow).transpose(1, 2)
        return _norm(x, self._last).transpose(1, 2)


def _norm(x: Tensor, own: Pair | tuple[None, None], condition: Sequence[Tensor] = ()) -> Tensor:
    """(batch, channels, time) to (batch, time, channels)."""
    x = F.layer_norm(x.transpose(1, 2), x.shape[1:2], own[0], own[1], _EPS)
    return torch.addcmul(condition[1], x, condition[0]) if condition else x


def stages(target: Target, read: Read, name: str, net: Net, padding: Padding) -> list[Vocos]:
    """At a ratio of one, a sampling block only multiplies its input by three."""
    names = (f"{name}.downsample.{i}.1" for i in range(len(net.sample_ratios)))
    return [Vocos(target, read, each, STAGE_LAYERS, padding, gain=3.0) for each in names]
