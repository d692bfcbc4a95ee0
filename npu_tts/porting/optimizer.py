"""Walks a model, and swaps in each fused operator whose match is confirmed."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn

from npu_tts.errors import InputError
from npu_tts.porting import rebinding
from npu_tts.porting.attention import SDPA, InterfaceSwap, SdpaSwap
from npu_tts.porting.example import audit
from npu_tts.porting.layer import Unrelated
from npu_tts.porting.layer_norm import AddLayerNormSwap, norms_called
from npu_tts.porting.report import Change, Report, Skip
from npu_tts.porting.rms_norm import RmsNormSwap
from npu_tts.porting.rope import RopeFunctionSwap, RopeMethodSwap, rotated_count
from npu_tts.porting.snake import SnakeSwap
from npu_tts.porting.spelled_attention import SpelledAttentionSwap
from npu_tts.porting.stft import StftSwap
from npu_tts.porting.swap import Swap, declined
from npu_tts.porting.swiglu import SwigluSwap, tied_weights
from npu_tts.porting.weight_norm import WeightNormFinder


def optimize(module: nn.Module, example: Any = None) -> Report:
    """Swap fused operators into `module`, in place, for inference. The report lists them and can `undo()` them.

    `example` is an input: a tensor, a tuple of arguments or a dict of keyword arguments. With one, the module is run
    once, and a swap that differs there from the code that it replaces is taken back.
    """
    _require_module(module)
    report, weight_norms, tied = Report(), WeightNormFinder(module), tied_weights(module)
    try:
        for path, inner in module.named_modules():
            _visit(path, inner, chain(weight_norms.swaps(inner), _layers(inner, tied), _inside(path, inner)), report)
        if example is not None:
            audit(module, example, [change.swap for change in report.changed])
    except BaseException:
        report.undo()
        raise
    for change in [change for change in report.changed if change.swap.failed_audit]:
        change.swap.detach()
        report.changed[:] = [other for other in report.changed if other is not change]
        report.skipped.append(Skip(change.path, change.operator, "it differs on the example"))
    return report


def restore(module: nn.Module) -> None:
    """Undo every swap in `module`. Use this for a copy of an optimized model, which has no report."""
    _require_module(module)
    for inner in module.modules():
        for swap in _attached(inner):
            swap.detach()


def _require_module(module: Any) -> None:
    if not isinstance(module, nn.Module):
        held = [name for name, value in getattr(module, "__dict__", {}).items() if isinstance(value, nn.Module)]
        advice = f" Pass its `.{held[0]}`." if held else ""
        raise InputError(f"Expected a torch.nn.Module, not {type(module).__name__}.{advice}")


def _attached(module: nn.Module) -> list[Swap]:
    holders = module, *module._forward_pre_hooks.values()
    values = [value for holder in holders for value in getattr(holder, "__dict__", {}).values()]
    inner = [swap for value in values if isinstance(value, rebinding.Rebound) for swap in value.swaps]
    return [*inner, *(value for value in values if isinstance(value, Swap))]


def _place(swap: Swap) -> tuple[Any, ...]:
    return id(swap.owner), swap.name, getattr(swap, "symbol", None)


def _visit(path: str, module: nn.Module, candidates: Iterable[Swap | Skip], report: Report) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        if not any(skip.operator == "all" and path.startswith(f"{skip.path}.".lstrip(".")) for skip in report.skipped):
            report.skipped.append(Skip(path, "all", "it is TorchScript; optimize the module that it was made from"))
        return
    earlier = _attached(module)
    for swap in earlier:
        swap.refresh()
        if swap.reported:
            report.skipped.append(Skip(path, swap.operator, "it is optimized already"))
    taken, skips = {_place(swap) for swap in earlier}, []
    for found in candidates:
        if isinstance(found, Skip):
            skips.append(found)
        elif _place(found) not in taken:
            try:
                detail = found.recognise()
            except Unrelated:
                pass
            except Exception as error:
                skips.append(Skip(path, found.operator, str(declined(error))))
            else:
                report.changed.append(Change(path, found.operator, detail, found))
                found.attach()
                taken.add(_place(found))
    swapped = {swap.operator for swap in _attached(module)}
    report.skipped.extend(skip for skip in dict.fromkeys(skips) if skip.operator not in swapped)


def _layers(module: nn.Module, tied: set[int]) -> Iterator[Swap]:
    if type(module).forward is not nn.Module.forward:
        yield from (RmsNormSwap(module), SnakeSwap(module), SwigluSwap(module, tied=tied))


def _inside(path: str, module: nn.Module) -> Iterator[Swap | Skip]:
    """Find candidates among the functions that the methods call. A name selects a candidate, and never confirms it."""
    for name, function in rebinding.methods(module):
        if norms_called(module, function.__code__):
            yield AddLayerNormSwap(module, name)
        if rebinding.reaches(function, (torch.stft, torch.istft)):
            yield StftSwap(module, name)
        if rotated_count(function):
            yield RopeMethodSwap(module, name)
        for symbol, value in rebinding.globals_read(function).items():
            if InterfaceSwap.is_registry(value) and "forward" in name:
                yield InterfaceSwap(module, name, symbol)
            elif SdpaSwap.leads_to_sdpa(value, symbol in rebinding.roots(function.__code__, SDPA)):
                yield SdpaSwap(module, name, symbol)
            elif callable(value) and not isinstance(value, type):
                if rotated_count(value):
                    yield RopeFunctionSwap(module, name, symbol)
                elif "rotate_half" in symbol or re.search("rotary|rope", symbol.partition("apply")[2]):
                    yield Skip(path, "rope", f"{symbol} is not a function of (q, k, cos, sin) or (x, cos, sin)")
        if any("softmax" in each.lower() for each in function.__code__.co_names):
            yield SpelledAttentionSwap(module, name)
