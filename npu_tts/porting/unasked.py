"""Attention weights that a model returns although its caller has not asked for them, as Bark does."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils._pytree import tree_map_only

from npu_tts.errors import NpuTtsError
from npu_tts.ops.contract import Kernel
from npu_tts.porting.rebinding import OuterSwap

_FLAGS = ("output_attentions", "need_weights")


class _Thread(threading.local):
    unasked: nn.Module | None = None  # the module whose `forward` is running, if its caller wants no weights


_thread = _Thread()


def flag_of(module: nn.Module) -> tuple[int, inspect.Parameter] | None:
    """The parameter by which a caller asks for the weights, and its position."""
    parameters = enumerate(inspect.signature(type(module).forward).parameters.values())
    return next(((position, each) for position, each in parameters if each.name in _FLAGS), None)


def is_unasked(module: nn.Module) -> bool:
    """A hook sees the weights whatever the caller says."""
    return _thread.unasked is module and not module._forward_hooks and not torch_module._global_forward_hooks


class FlagReader(OuterSwap):
    """Notes that flag while `forward` runs, because the matmuls may be in another method."""

    operator = "attention"
    reported = False

    def around(self, method: Kernel) -> Kernel:
        if not (flag := flag_of(self.owner)):
            return method
        position, name, default = flag[0], flag[1].name, flag[1].default

        def run(*args: Any, **kwargs: Any) -> Any:
            asked = args[position] if position < len(args) else kwargs.get(name, default)
            outer, _thread.unasked = _thread.unasked, args[0] if asked is False or asked is None else None
            try:
                return method(*args, **kwargs)
            finally:
                _thread.unasked = outer

        return run


class Unasked(Tensor):
    """It is computed if it is ever used."""

    _compute: Callable[[], Tensor]
    _sources: list[tuple[Tensor, int]]
    _device_type: str
    _value: Tensor | None = None

    @staticmethod
    def of(like: Any, compute: Callable[[], Tensor], sources: list[Tensor]) -> Tensor:
        make = Tensor._make_wrapper_subclass
        result: Any = make(Unasked, like.shape, dtype=like.dtype, device=like.device)
        result._compute, result._device_type = compute, like.device.type
        result._sources = [(source, source._version) for source in sources if not source.is_inference()]
        return result

    def _computed(self) -> Tensor:
        if self._value is None:
            if any(source._version != version for source, version in self._sources):
                raise NpuTtsError(
                    "npu_tts.optimize left out these attention weights, because the call did not ask for them, and "
                    "the queries or keys have changed since. Ask for the weights, or undo the swaps."
                )
            with torch.no_grad(), torch.autocast(self._device_type, enabled=False):
                self._value = self._compute()
        return self._value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Unasked, Unasked._computed, (args, kwargs or {}))
        return func(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]  # TorchScript and C++ arrive there
