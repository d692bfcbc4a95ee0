"""Intercepts calls that a dispatch mode would miss: some operators above autograd, and the printing of tensors."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from npu_tts.dryrun import antipatterns, findings
from npu_tts.dryrun.kinds import REAL_STFT
from npu_tts.dryrun.values import leaves, on_device

aten = torch.ops.aten
Key = torch._C.DispatchKey

_FIRST = Key.PythonTLSSnapshot  # active under any dispatch mode. It comes before autocast and autograd
_AUTOCAST = Key.AutocastPrivateUse1  # type: ignore[attr-defined]
# Outside inference mode torch-npu launches these, or takes them apart, at autograd's level, which is above any mode.
_RECURRENT = (aten.lstm.input, aten.lstm.data, aten.lstm_cell.default, aten.gru.input)
_INSPECTED: dict[Any, Callable[..., None]] = {
    aten.scaled_dot_product_attention.default: antipatterns.attention,
    aten.gru.data: antipatterns.packed_input,
    aten.rnn_tanh.data: antipatterns.packed_input,
    aten.rnn_relu.data: antipatterns.packed_input,
}
_ABOVE_AUTOGRAD = (aten.one_hot.default, *_RECURRENT, *_INSPECTED)


class _NoGradient(torch.autograd.Function):
    """Lets the forward pass run in a program that did not switch autograd off."""

    @staticmethod
    def forward(context: Any, result: Tensor, source: Tensor) -> Tensor:
        return result.detach()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> None:
        raise NotImplementedError("dry run: there is no CPU reference for the gradient of torch-npu's recurrent layers")


def _is_plain_on_device(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and on_device(tensor)


def _skip_autograd(op: Any, usual: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_plain_on_device(args[0]) or keys.has(_AUTOCAST):  # autocast calls the operator anew
        return usual.call_boxed(keys, *args, **kwargs)
    if op in _INSPECTED:
        _INSPECTED[op](*args)
    tracked = [arg for arg in leaves(args) if getattr(arg, "requires_grad", False)] if torch.is_grad_enabled() else []
    if tracked and op not in _RECURRENT:
        return usual.call_boxed(keys, *args, **kwargs)
    with torch.no_grad():
        results = usual.call_boxed(keys.remove(Key.AutogradPrivateUse1), *args, **kwargs)
    return tree_map_only(Tensor, lambda result: _NoGradient.apply(result, tracked[0]), results) if tracked else results


def _istft(usual: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """It is taken apart at autograd's level, so a mode sees only the `equal` that checks its window."""
    with findings.inside("torch.istft", REAL_STFT):
        return usual.call_boxed(keys, *args, **kwargs)


def attach(mode: Callable[[], AbstractContextManager[Any]]) -> torch.library.Library:
    """The kernels stay registered for as long as the result is alive."""
    real = torch._tensor_str._str_intern

    def formatted(tensor: Tensor, **options: Any) -> str:  # torch switches modes off while it formats a tensor
        if not _is_plain_on_device(tensor):
            return real(tensor, **options)
        with mode(), findings.as_one("blocking_call", "printing a tensor", "Print it after the loop."):
            return real(tensor, **options)

    torch._tensor_str._str_intern = formatted  # type: ignore[assignment]
    library = torch.library.Library("aten", "IMPL")
    for op in _ABOVE_AUTOGRAD:
        usual = torch.library.get_kernel(op, _FIRST.name)
        library.impl(op, functools.partial(_skip_autograd, op, usual), _FIRST.name, with_keyset=True)
    usual = torch.library.get_kernel(aten.istft.default, _FIRST.name)
    library.impl(aten.istft.default, functools.partial(_istft, usual), _FIRST.name, with_keyset=True)
    return library
