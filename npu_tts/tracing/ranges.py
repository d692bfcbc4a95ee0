"""Named ranges that tell a profiler which stage a model is in, and that carry notes about the model.

They reach any torch or torch_npu profiler, whoever started it, so a trace can be read without a second file. While
nothing records, a stage costs one check and makes no call to the device.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ContextDecorator, ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from npu_tts.tracing import notes

STAGE_PREFIX = "stage:"
DEVICE_WAIT = "device wait"  # the stage of the one wait that each step of the engine is meant to have
TIMING = "timing"  # the stage of replays whose results nobody reads. The dry run computes no values for them
REQUEST = "npu-tts-request"
MSPROF_VARIABLE = "NPU_TTS_MSPROF"  # `profile record -- COMMAND` sets it to its output folder
_MAX_MSTX_NAME = 128  # each CANN release limits a name's length. Stages and step notes fit in every release

Watcher = Callable[[str], AbstractContextManager[Any]]  # takes a range's name. Its context lasts as long as the range


@contextmanager
def _mstx_range(name: str) -> Iterator[None]:
    """msprof sees none of torch's ranges, only those of CANN's own mstx module."""
    if len(name) > _MAX_MSTX_NAME and (long_note := notes.from_name(name)):
        notes.append(Path(os.environ[MSPROF_VARIABLE]), *long_note)
        yield
        return
    mstx = import_module("mstx")
    handle = mstx.range_start(name, None)
    try:
        yield
    finally:
        mstx.range_end(handle)


class _Thread(threading.local):
    watchers: tuple[Watcher, ...] = (_mstx_range,) if os.environ.get(MSPROF_VARIABLE) and find_spec("mstx") else ()


_thread = _Thread()
stage_counters: list[Watcher] = []  # the dry run adds these. They see the stages of all threads, but get no notes


def _watchers() -> tuple[Watcher, ...]:
    torch = sys.modules.get("torch")
    # torch_npu's profiler sets this flag too, but not the Python one in torch.autograd.profiler.
    if torch is not None and torch.autograd._profiler_enabled():
        return (*_thread.watchers, torch.profiler.record_function)
    return _thread.watchers


def _open(watchers: tuple[Watcher, ...], name: str) -> ExitStack:
    with ExitStack() as ranges:
        for watcher in watchers:
            ranges.enter_context(watcher(name))
        return ranges.pop_all()


class stage(ContextDecorator):
    """Marks a block or a function as a stage of a model: `with stage("vocoder"):`, or `@stage("vocoder")`.

    Where stages nest, time and kernels belong to the innermost.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._ranges: ExitStack | None = None

    def _recreate_cm(self) -> "stage":
        return stage(self.name)  # a decorated function may be in several threads at once

    def __enter__(self) -> None:
        if watchers := (*_watchers(), *stage_counters):
            self._ranges = _open(watchers, STAGE_PREFIX + self.name)

    def __exit__(self, *error: object) -> None:
        if self._ranges:
            self._ranges.close()


def recording() -> bool:
    """Whether anything records this thread's stages and notes."""
    return bool(_watchers())


def note(kind: str, **facts: Any) -> None:
    """Leave JSON values in the recording, as an empty range."""
    if watchers := _watchers():
        _open(watchers, notes.as_name(kind, facts)).close()


@contextmanager
def request() -> Iterator[None]:
    """Marks the block whose time a report accounts for. The default is the first stage to the last."""
    with _open(_watchers(), REQUEST):
        yield


@contextmanager
def watching(watcher: Watcher, alone: bool = False) -> Iterator[None]:
    """Pass this thread's ranges to `watcher` too. With `alone`, the other watchers get none."""
    before = _thread.watchers
    _thread.watchers = (watcher,) if alone else (*before, watcher)
    try:
        yield
    finally:
        _thread.watchers = before
