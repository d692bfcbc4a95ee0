"""The large matrices of a model. Each is stored in the layout that its device reads fastest."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts import ops
from npu_tts.ops.compare import Trial, try_kernel
from npu_tts.ops.contract import HALF, Call, Draw, Implementation, Kernel, Operator, dtype_name
from npu_tts.ops.int8_linear import quantise
from npu_tts.ops.policy import EVERY_SHAPE, Matmul, weights_key
from npu_tts.ops.site import listed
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
            self._kernel = _as_int8(target, site, self._kernel, tuple(self._arguments), weight.shape)
        elif target.device.type == "npu":
            placed = _for_ascend(target, site, target.put(weight))
            # With an NZ weight, torch-npu would take two more kernels for a bias, and an add takes one.
            tiled = torch.ops.npu.get_npu_format(placed) == _FRACTAL_NZ
            bias, self._added = (None, bias) if tiled else (bias, None)
            self._arguments = [placed, bias]
            self._kernel = target.policy.watch_matmul(_on_ascend(target, site, placed, bias))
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


def _as_int8(target: ops.Target, site: str, kernel: Kernel, arguments: tuple[object, ...], shape: torch.Size) -> Kernel:
    """int8 stays if it is slower, since the user asked for it. The start-up table says so."""
    plain, timed = dtype_name(target.dtype), target.policy.picks.get(weights_key(site, "int8"), {})
    slower = [int(rows) for rows, fastest in timed.items() if fastest == plain]
    target.note("weights", site, "int8", f"timed slower than {plain} for batches of {listed(slower)}" if slower else "")

    def challenger() -> Kernel:
        return partial(F.linear, weight=target.zeros(*shape))

    zeros = partial(torch.zeros, dtype=target.dtype, device=target.device)
    return target.policy.watch_matmul(
        Matmul(site, "int8", kernel, arguments, zeros, plain, challenger, replaceable=False)
    )


def _nz_competes(target: ops.Target, weight: Tensor) -> bool:
    left_open = target.nz is None and target.fused and weight.dtype in HALF
    return left_open and target.hardware in chips.names(nz_competes=True)


def _on_ascend(target: ops.Target, site: str, weight: Tensor, bias: Tensor | None) -> Matmul:
    def challenger() -> Kernel:
        product = partial(F.linear, weight=_tiled(weight.clone()))
        return product if bias is None else lambda x: product(x).add_(bias)

    competes = _nz_competes(target, weight) and not target.policy.against_implementation(_WEIGHTS, _NZ)
    return Matmul(site, "ND", F.linear, (weight, bias), weight.new_zeros, "NZ", challenger if competes else None)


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


def try_matmul(matmul: Matmul, shape: torch.Size) -> Trial:
    """Checks a plain layer on noise. A static kernel takes the place of CANN's own, which needs no check."""
    weight, bias = matmul.arguments
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(weight.dtype).to(weight.device)
    plain = replace(
        _WEIGHTS, reference=lambda x: F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
    )
    return try_kernel(plain, lambda x: matmul.kernel(x, weight, bias), [x])


def tiled_by_default(target: ops.Target) -> bool:
    """Whether the chip keeps weights in the NZ layout with no option and no timing. A bias then costs a kernel."""
    return target.fused and target.hardware in chips.names(nz=True)


def _for_ascend(target: ops.Target, site: str, weight: Tensor) -> Tensor:
    """Convert the weight to NZ, Ascend's tiled layout, if the user, the chip or a timing says so."""
    timed = (
        target.policy.picks.get(weights_key(site, "ND"), {}).get(EVERY_SHAPE) if _nz_competes(target, weight) else None
    )
    by_default = timed == "NZ" or tiled_by_default(target)
    if not (by_default if target.nz is None else target.nz):
        asked = "NZ is switched off" if target.nz is False or not target.fused else f"NZ is opt-in on {target.hardware}"
        target.note("weights", site, "ND", "NZ was timed no faster" if timed else asked)
        return weight
    if weight.dtype not in HALF:
        target.note("weights", site, "ND", "NZ has no float32")
        return weight
    if isinstance(barred := target.runnable(_WEIGHTS, _NZ, Call(dtype=weight.dtype, shape=weight.shape)), str):
        target.note("weights", site, "ND", barred)
        return weight
    weight = _tiled(weight)
    if torch.ops.npu.get_npu_format(weight) == _FRACTAL_NZ:
        target.note("weights", site, "NZ", "timed faster than ND" if timed else "")
    else:
        target.note("weights", site, "ND", declined := "torch-npu declined the cast to NZ")
        target.policy.fallbacks.append(declined)
    return weight
