"""Folds weight norm: the weight is computed once, not at every call. `g` and `v` and their keys stay unchanged."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.weight_norm import WeightNorm

from npu_tts.ops.contract import Kernel
from npu_tts.porting.derived import Derived
from npu_tts.porting.probe import Probe, agree, bare_copy, on_host, tensors_of
from npu_tts.porting.swap import Declined, Swap, require_inference


def _scale(g: Tensor, v: Tensor) -> Tensor:
    """`g` has one value for each slice of `v`, and its shape tells along which dimension."""
    within = [dim for dim in range(v.dim()) if not g.dim() or g.shape[dim] == 1]
    wide = v.float()
    return g / (wide.square().sum(within, keepdim=True).sqrt() if within else wide.abs())


class _Folded(Swap):
    operator = "weight_norm"

    def sources(self, *args: Any) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def compute(self, g: Tensor, v: Tensor) -> tuple[Any, ...]:
        """The model's own code and its arguments, for these tensors."""
        raise NotImplementedError

    def confirm(self, g: Tensor, v: Tensor) -> None:
        if g.dim() not in (0, v.dim()):
            raise Declined("it differs from weight norm")
        probe = Probe("_weight_norm_interface", "norm", "linalg_vector_norm", "sum", "sqrt")
        with on_host():
            g, v = (probe.draw(*(min(size, 3) for size in tensor.shape)) for tensor in (g, v))
            if not agree(probe.run(*self.compute(g, v)), v * _scale(g, v)):
                raise Declined("it differs from weight norm on sample input")
        probe.require_smooth()

    def kind_of_call(self, *args: Any) -> Hashable:
        g, v = self.sources(*args)
        require_inference(v, [g])
        if v.is_inference():
            raise Declined("its weights were made in inference mode, where a change to them cannot be detected")
        return v.device, v.dtype, v.shape, g.shape

    def plan(self, *args: Any) -> Kernel:
        g, v = self.sources(*args)
        self.confirm(g, v)
        self.note("folded", v.device, v.dtype)

        def fold(g: Tensor, v: Tensor) -> Tensor:
            function, *arguments = self.compute(g, v)
            return function(*arguments)

        weight = Derived(fold)
        return lambda *args: weight(*self.sources(*args))


class HookSwap(_Folded):
    """For `torch.nn.utils.weight_norm`. The owner is its hook. The layer keeps the last weight anyway."""

    def sources(self, layer: nn.Module) -> tuple[Tensor, Tensor]:
        return getattr(layer, f"{self.owner.name}_g"), getattr(layer, f"{self.owner.name}_v")

    def compute(self, g: Tensor, v: Tensor) -> tuple[Any, ...]:
        layer = nn.Module()
        layer._buffers |= {f"{self.owner.name}_g": g, f"{self.owner.name}_v": v}
        return self.own, layer

    def recognise(self) -> str:
        dim = self.owner.dim
        shape = [3] * max(dim + 1, -dim, 3)
        lengths = [size if axis == dim % len(shape) else 1 for axis, size in enumerate(shape)] if dim != -1 else []
        self.confirm(torch.empty(lengths, device="meta"), torch.empty(shape, device="meta"))
        return "folded"


class ParametrizationSwap(_Folded):
    """For `torch.nn.utils.parametrizations.weight_norm`. The folded weight is a copy that the layer did not have."""

    def sources(self) -> tuple[Tensor, Tensor]:
        return self.owner.original0, self.owner.original1

    def compute(self, g: Tensor, v: Tensor) -> tuple[Any, ...]:
        return (self.method(bare_copy(self.owner, {"original0": g, "original1": v})),)

    def kind_of_call(self, *args: Any) -> Hashable:
        return super().kind_of_call(), *map(type, self.owner)

    def recognise(self) -> str:
        self.confirm(*self.sources())
        return "folded"


class ScaledSwap(ParametrizationSwap):
    """Keeps only g / |v|, where a copy of the weight would cost too much memory."""

    def recognise(self) -> str:
        super().recognise()
        return "folded into one multiplication, to save a copy of the weight"

    def plan(self, *args: Any) -> Kernel:
        g, v = self.sources()
        self.confirm(g, v)
        self.note("scaled", v.device, v.dtype)
        scale = Derived(lambda g, v: _scale(g, v).to(v.dtype))
        return lambda: self.owner.original1 * scale(*self.sources())


class WeightNormFinder:
    """Finds weight norms. Folded copies may take a quarter of the model's size, or 32 MiB. Small weights come first."""

    def __init__(self, model: nn.Module) -> None:
        room = max(sum(p.nbytes for p in model.parameters() if not nn.parameter.is_lazy(p)) // 4, 32 << 20)
        sizes = {found: tensors_of(found)["original1"].nbytes for found in model.modules() if _two_originals(found)}
        self._copied = set()
        for found in sorted(sizes, key=sizes.__getitem__):
            if (room := room - sizes[found]) >= 0:
                self._copied.add(found)

    def swaps(self, module: nn.Module) -> Iterator[Swap]:
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, WeightNorm):
                yield HookSwap(hook, "compute_weight")
        if _two_originals(module):
            yield (ParametrizationSwap if module in self._copied else ScaledSwap)(module)


def _two_originals(module: Any) -> bool:
    return isinstance(module, ParametrizationList) and module.ntensors == 2
