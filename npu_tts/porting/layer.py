"""A swap for the whole `forward` of a small module that maps one tensor to another."""

import contextlib
import inspect
import re
from collections.abc import Hashable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from npu_tts.ops.contract import FLOATS, Kernel
from npu_tts.porting.probe import SHORT, Probe, bare_copy, on_host, require_no_stores, tensors_of
from npu_tts.porting.swap import DEVICES, Declined, Swap, declined, replaced, require_inference, settings


class Unrelated(Declined):
    """The module does not even resemble the operator, so the report leaves it out."""


def require_no_hooks(module: nn.Module) -> None:
    """Decline if a submodule that the fast path does not call has a hook."""
    if module._forward_hooks or module._forward_pre_hooks or replaced(module, "forward"):
        raise Declined(f"its {type(module).__name__} has a hook, which would not be called")
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        raise Declined("there is a hook on all modules, which would not be called")


def vectors(module: nn.Module, most: int) -> dict[str, Tensor]:
    """Return the module's tensors. Decline unless it has only up to `most` float vectors of one length."""
    tensors = tensors_of(module)
    if any(tensors_of(inner) for inner in module.modules() if inner is not module):
        raise Declined("it has layers of its own")
    if len(tensors) > most or len({tensor.shape for tensor in tensors.values()}) > 1:
        raise Declined(f"it has the tensors {', '.join(tensors)}")
    if any(tensor.numel() not in tensor.shape or not tensor.is_floating_point() for tensor in tensors.values()):
        raise Declined("its weights are not vectors of floats")
    return tensors


class LayerSwap(Swap):
    allowed: ClassVar[tuple[str, ...]]  # the ATen operators that it may call, besides plain arithmetic
    # A module that does not match is reported if it calls one of `typical_calls`, or its name matches `names`.
    typical_calls: ClassVar[tuple[str, ...]]
    names: ClassVar[str]

    def inputs(self) -> list[tuple[int, ...]]:
        """The input shapes to try before any real call has been seen."""
        raise NotImplementedError

    def match(self, probe: Probe, module: nn.Module, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        """Return the formula that the copy `module` computes for input of this rank, width and dtype."""
        raise NotImplementedError

    def fast(self, formula: Any, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Kernel:
        raise NotImplementedError

    def width(self, x: Tensor) -> int:
        return x.shape[-1]

    def bypassed(self) -> list[nn.Module]:
        """The submodules that the fast path does not call."""
        return list(self.owner.modules())[1:] if self.owner._modules else []

    def recognise(self) -> str:
        """The module is tried in eval mode and in float32, where samples show the smallest differences."""
        probe = Probe(*self.allowed)
        try:
            return self._recognise(probe)
        except Exception as error:
            named = re.search(self.names, type(self.owner).__name__, re.IGNORECASE)
            raise declined(error) if named or set(probe.calls) & set(self.typical_calls) else Unrelated() from None

    def _recognise(self, probe: Probe) -> str:
        *others, last = self.inputs()
        for shape in others:
            with contextlib.suppress(Declined):
                return str(self._confirm(probe, shape, torch.float32, wide=True))
        return str(self._confirm(probe, last, torch.float32, wide=True))

    def _confirm(self, probe: Probe, shape: tuple[int, ...], dtype: torch.dtype, wide: bool = False) -> Any:
        if replaced(self.owner, self.name):
            raise Declined("something else has replaced its forward")
        for module in (self.owner, *self.bypassed()):
            require_no_stores(type(module).forward)
        with on_host():
            copied_module = bare_copy(self.owner)
            if wide:
                nn.Module.train(copied_module, False)
                nn.Module.float(copied_module)
            return self.match(probe, copied_module, shape, dtype)

    def attach(self) -> None:
        """If the weights show the device, choose the implementation now, so that the report can name it."""
        super().attach()
        weight = next(self.owner.parameters(), None)
        if weight is not None and weight.device.type in DEVICES and weight.dtype in FLOATS:
            with contextlib.suppress(Declined):  # the first call will say why
                shape = self.inputs()[0]
                formula = self._confirm(Probe(*self.allowed), shape, weight.dtype)
                self.fast(formula, shape, weight.device, weight.dtype)

    def kind_of_call(self, *args: Any, **kwargs: Any) -> Hashable:
        x, *others = (*args, *kwargs.values()) or (None,)
        if others or not isinstance(x, Tensor):
            raise Declined("it is given more than its input")
        owner, inner = self.owner, self.bypassed()
        tensors = [tensor for module in (owner, *inner) for tensor in tensors_of(module).values()]
        require_inference(x, tensors)
        for module in inner:
            require_no_hooks(module)
        layout = [(tensor.dtype, tensor.shape) for tensor in tensors] + [(type(m), settings(m)) for m in inner]
        return x.device, x.dtype, x.dim(), self.width(x), type(owner).forward, settings(owner), *kwargs, *layout

    def plan(self, *args: Any, **kwargs: Any) -> Kernel:
        (x,) = *args, *kwargs.values()
        if kwargs and [*kwargs] != [*inspect.signature(self).parameters][:1]:
            raise Declined("it is given another argument than its first")
        fast = self.fast(self._confirm(Probe(*self.allowed), x.shape, x.dtype), x.shape, x.device, x.dtype)
        return (lambda **named: fast(*named.values())) if kwargs else fast


def rows(shape: tuple[int, ...], length: int) -> tuple[int, ...]:
    """A shape of the same rank and width, with `length` positions."""
    leading = min(length, 1024) if length != SHORT else 2, 3, *[1] * len(shape)
    return (*leading[: max(len(shape) - 2, 0)], length, shape[-1])[-len(shape) :]
