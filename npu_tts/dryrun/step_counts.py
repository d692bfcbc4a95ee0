"""Counts launches by module and by step, and opens their accounts of time. Each counts its own thread's work."""

import functools
import inspect
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from npu_tts.dryrun import accounts, clock, findings, keyed_counts
from npu_tts.dryrun.keyed_counts import MODULE, STEP, STEPS_VARIABLE
from npu_tts.dryrun.runtime import this_thread
from npu_tts.tracing import ranges


class _Open(threading.local):
    in_children = 0  # launches of the modules that the running one has called

    def __init__(self) -> None:
        self.steps: dict[str, tuple[FrameType, AbstractContextManager[None]]] = {}


_open = _Open()
_parents, _names = WeakIdKeyDictionary(), WeakIdKeyDictionary()


@contextmanager
def _account(*key: str) -> Iterator[None]:
    launches = this_thread.issued[0]
    clock.settle()
    with accounts.opened(*key):
        try:
            yield
        finally:
            clock.settle()
            if len(accounts.thread.open) == 1:
                findings.outermost_ends(this_thread.issued[0] - launches)


@contextmanager
def _step(name: str) -> Iterator[None]:
    launches, syncs = this_thread.issued
    try:
        with _account(STEP, name), findings.muted() if name == ranges.DEVICE_WAIT else nullcontext():
            yield
    finally:
        counts = keyed_counts.row(STEP, name, this_thread.issued[0] - launches)
        counts[1] += this_thread.issued[1] - syncs
        counts[0] += 1


def _remember_parent(parent: Module, name: str, child: Module | None) -> None:
    """Keeps the first parent, because a slice of a ModuleList registers its layers again."""
    if child is not None and (child not in _parents or _parents[child]() is None):
        _parents[child] = weakref.ref(parent)


def _name(module: Module) -> str:
    """Its path from the outermost module, with the layers of a list under one name."""
    if module not in _names:
        line = [module]
        while (parent := _parents.get(line[-1], type(None))()) is not None and all(parent is not m for m in line):
            line.append(parent)
        for root in (line[-1], module):
            for path, each in root.named_modules(prefix=type(root).__name__):
                _names.setdefault(each, re.sub(r"\.\d+(?=\.|$)", ".*", path))
    return _names[module]


def _count_modules() -> None:
    real = Module._call_impl

    @functools.wraps(real)
    def _call_impl(self: Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return real(self, *args, **kwargs)
        issued = this_thread.issued
        launches, syncs, siblings, _open.in_children = issued[0], issued[1], _open.in_children, 0
        try:
            with _account(MODULE, _name(self), type(self).__name__):
                return real(self, *args, **kwargs)
        finally:
            if launches := issued[0] - launches:
                counts = keyed_counts.row(MODULE, _name(self), type(self).__name__)
                for column, added in enumerate((1, launches, launches - _open.in_children, issued[1] - syncs)):
                    counts[column] += added
            _open.in_children = siblings + launches

    Module._call_impl = _call_impl  # type: ignore[method-assign]
    torch.nn.modules.module.register_module_module_registration_hook(_remember_parent)


def _owners(frame: FrameType) -> set[str]:
    """What may stand before a function's name: its module, or a class of its first argument."""
    first = frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
    module = str(frame.f_globals.get("__name__"))
    return {"", module, module.rpartition(".")[2], *(kind.__name__ for kind in type(first).__mro__)}


def _count_functions(names: list[str]) -> None:
    """A name is `function`, `Class.method`, or `Class` for its `forward`. A nested call is not a new step."""
    wanted: dict[str, list[tuple[str, str]]] = {}
    for name in names:
        owner, _, function = name.rpartition(".")
        wanted.setdefault(function, []).append((name, owner))
        wanted.setdefault("forward", []).append((name, function))

    def on_event(frame: FrameType, event: str, _: Any) -> None:
        if event not in ("call", "return") or frame.f_code.co_name not in wanted:
            return
        if not frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # the body of a class has its name too
            return
        for name, owner in wanted[frame.f_code.co_name]:
            if event == "call" and name not in _open.steps and owner in _owners(frame):
                _open.steps[name] = frame, (step := _step(name))
                step.__enter__()
            elif event == "return" and _open.steps.get(name, (None,))[0] is frame:
                _open.steps.pop(name)[1].__exit__(None, None, None)

    threading.setprofile(on_event)
    sys.setprofile(on_event)


def attach() -> None:
    ranges.stage_counters.append(lambda label: _step(label.removeprefix(ranges.STAGE_PREFIX)))
    _count_modules()
    if names := os.environ.get(STEPS_VARIABLE, "").split():
        _count_functions(names)
