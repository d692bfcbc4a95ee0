"""Brings into the shadow's sight what a dispatch mode would miss."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from npu_tts.dryrun import habits
from npu_tts.dryrun.values import leaves, on_device

aten = torch.ops.aten
Key = torch._C.DispatchKey

_FIRST = Key.PythonTLSSnapshot  # on while any dispatch mode is, and before autocast and autograd
_AUTOCAST = Key.AutocastPrivateUse1  # type: ignore[attr-defined]
_ATTENTION = aten.scaled_dot_product_attention.default
# Outside inference mode torch-npu launches these, or takes them apart, at autograd's level, which is above any mode.
_ABOVE_AUTOGRAD = (
    *(_ATTENTION, aten.one_hot.default),
    *(aten.lstm.input, aten.lstm.data, aten.lstm_cell.default, aten.gru.input),
)


def _pass_on_whole(op: Any, usual: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if type(args[0]) in (Tensor, torch.nn.Parameter) and on_device(args[0]) and not keys.has(_AUTOCAST):
        if op is _ATTENTION:
            habits.attention(*args)
        if not (torch.is_grad_enabled() and any(getattr(arg, "requires_grad", False) for arg in leaves(args))):
            keys = keys.remove(Key.AutogradPrivateUse1)
    return usual.call_boxed(keys, *args, **kwargs)


def attach(shadow: Callable[[], AbstractContextManager[Any]]) -> torch.library.Library:
    """Holds for as long as the result lives."""
    real = torch._tensor_str._str_intern

    def formatted(tensor: Tensor, **options: Any) -> str:  # torch switches modes off while it formats a tensor
        with shadow() if type(tensor) in (Tensor, torch.nn.Parameter) and on_device(tensor) else nullcontext():
            return real(tensor, **options)

    torch._tensor_str._str_intern = formatted  # type: ignore[assignment]
    library = torch.library.Library("aten", "IMPL")
    for op in _ABOVE_AUTOGRAD:
        usual = torch.library.get_kernel(op, _FIRST.name)
        library.impl(op, functools.partial(_pass_on_whole, op, usual), _FIRST.name, with_keyset=True)
    return library
