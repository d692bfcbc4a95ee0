"""What a running model tells a profiler: the stage that it is in, and notes about itself.

Both are named ranges, so they reach any torch or torch_npu profiler, whoever started it, and a trace needs no second
file to be understood. While nothing listens, a stage costs one check and calls nothing on the device.
"""

import json
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ContextDecorator, ExitStack, contextmanager
from typing import Any
from urllib.parse import quote, unquote

STAGE_PREFIX = "stage:"
NOTE_PREFIX = "npu-tts-note-1:"  # with the version of the notes' format

Watcher = Callable[[str], AbstractContextManager[Any]]  # given a range's name, and held open for as long as it is


class _Thread(threading.local):
    watchers: tuple[Watcher, ...] = ()


_thread = _Thread()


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
        if watchers := _watchers():
            self._ranges = _open(watchers, STAGE_PREFIX + self.name)

    def __exit__(self, *error: object) -> None:
        if self._ranges:
            self._ranges.close()


def recording() -> bool:
    """Whether anything listens to this thread's stages and notes."""
    return bool(_watchers())


def note(kind: str, **facts: Any) -> None:
    """Leave JSON values in the recording, as an empty range. Quoted, since torch's export does not escape names."""
    if watchers := _watchers():
        _open(
            watchers, f"{NOTE_PREFIX}{kind}:{quote(json.dumps(facts, separators=(',', ':')), safe=':,{}[] ')}"
        ).close()


def read_note(name: str) -> tuple[str, dict[str, Any]] | None:
    """The kind and facts of the note that a range's name holds, if it holds a whole one."""
    if not name.startswith(NOTE_PREFIX):
        return None
    kind, _, text = name.removeprefix(NOTE_PREFIX).partition(":")
    try:
        facts = json.loads(unquote(text))
    except (ValueError, RecursionError):
        return None
    return (kind, facts) if isinstance(facts, dict) else None


@contextmanager
def watching(watcher: Watcher, alone: bool = False) -> Iterator[None]:
    """Pass this thread's ranges to `watcher` too, or with `alone` in the place of the other watchers."""
    before = _thread.watchers
    _thread.watchers = (watcher,) if alone else (*before, watcher)
    try:
        yield
    finally:
        _thread.watchers = before
