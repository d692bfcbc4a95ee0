"""The large matrices of a model. Each is stored in the layout that its device reads fastest."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts import ops
from npu_tts.ops.contract import HALF, Call, Draw, Implementation, Kernel, Operator
from npu_tts.ops.int8_linear import quantise
from npu_tts.platform import chips

_FRACTAL_NZ = 29
_WORTH_PACKING = 1 << 19  # from this number of elements on, oneDNN is faster even for one row


class Linear:
    """A linear layer.

    Set `reread` if one frame reads the weight many times, because int8 helps only then. Set `several` if even a single
    request gives the layer several tokens at a time.
    """

    def __init__(
        self,
        target: ops.Target,
        site: str,
        weight: Tensor,
        reread: bool = False,
        several: bool = False,
        bias: Tensor | None = None,
    ) -> None:
        self._kernel: Kernel = F.linear
        self._arguments: Sequence[object]
        self._added = bias = None if bias is None else target.put(bias)  # added after a kernel that takes no bias
        self.nbytes = weight.numel() * target.dtype.itemsize
        if target.int8 and reread:
            outputs, inputs = weight.shape
            self._kernel = target.choose(ops.INT8_LINEAR, site, inputs=inputs, outputs=outputs)
            self._arguments = [target.put(tensor) for tensor in quantise(weight, target.dtype)]
            self.nbytes = outputs * (inputs + target.dtype.itemsize)
            target.note("weights", site, "int8")
        elif target.device.type == "npu":
            self._arguments, self._added = [_for_ascend(target, site, target.put(weight)), bias], None
        elif target.device.type != "cpu" or target.dtype != torch.float32 or not target.fused:
            self._arguments, self._added = [target.put(weight), bias], None
        elif (several or weight.numel() >= _WORTH_PACKING) and torch.backends.mkldnn.is_available():
            self._kernel = torch.ops.mkldnn._linear_pointwise.default
            self._arguments = [torch.ops.mkldnn._reorder_linear_weight(weight.float(), 16), None, "none", [], ""]
            target.note("weights", site, "packed for oneDNN")
        else:
            self._kernel, self._arguments = torch.matmul, [target.put(weight.T)]
            target.note("weights", site, "transposed")

    def __call__(self, x: Tensor) -> Tensor:
        y = self._kernel(x, *self._arguments)
        return y if self._added is None else y.add_(self._added)


def _tiled(weight: Tensor) -> Tensor:
    config = torch.get_device_module("npu").config
    config.allow_internal_format = True  # only for the cast: with it on, no convolution can be captured
    try:
        return torch.ops.npu.npu_format_cast(weight, _FRACTAL_NZ)
    finally:
        config.allow_internal_format = False


def _examples(c: Call, draw: Draw) -> Iterator[tuple[Tensor, Tensor]]:
    yield draw(3, c.shape[1]), draw(*c.shape) / c.shape[1] ** 0.5


# The NZ layout counts as an implementation, so that the self-check tries it too.
_NZ = Implementation("NZ", lambda x, weight: F.linear(x, _tiled(weight)), {}, in_graphs=False)
_WEIGHTS = Operator("weights", lambda x, weight: F.linear(x, weight.to(x.dtype)), (_NZ,), examples=_examples)


def _for_ascend(target: ops.Target, site: str, weight: Tensor) -> Tensor:
    """Convert the weight to NZ, the tiled layout of Ascend's matrix unit, if the user or the chip table asks for it."""
    by_default = target.fused and target.hardware in chips.names(nz=True)
    if not (by_default if target.nz is None else target.nz):
        asked = "NZ is switched off" if target.nz is False or not target.fused else f"NZ is opt-in on {target.hardware}"
        target.note("weights", site, "ND", asked)
        return weight
    if weight.dtype not in HALF:
        target.note("weights", site, "ND", "NZ has no float32")
        return weight
    if isinstance(barred := target.runnable(_WEIGHTS, _NZ, Call(dtype=weight.dtype, shape=weight.shape)), str):
        target.note("weights", site, "ND", barred)
        return weight
    weight = _tiled(weight)
    if torch.ops.npu.get_npu_format(weight) == _FRACTAL_NZ:
        target.note("weights", site, "NZ")
    else:
        target.note("weights", site, "ND", declined := "torch-npu declined the cast to NZ")
        target.policy.fallbacks.append(declined)
    return weight
