"""Lets a program take its usual branches in a dry run that computes no values.

The same call first runs on the CPU, and each value that a line reads from a tensor is recorded. In the dry run each
read still happens, so that its cost is counted, but it returns the recorded value.
"""

import functools
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

from torch import Tensor

from benchmarks.contenders import Speak

_READS = ("item", "tolist", "__bool__", "__float__", "__index__", "__int__")

Line = tuple[str, int]


def _answering(answer: Callable[[Line, Tensor, Any], Any]) -> AbstractContextManager[Any]:
    def wrap(real: Any) -> Any:
        def read(tensor: Tensor) -> Any:
            caller = sys._getframe(1)
            return answer((caller.f_code.co_filename, caller.f_lineno), tensor, real(tensor))

        return read

    return mock.patch.multiple(Tensor, **{name: wrap(getattr(Tensor, name)) for name in _READS})


class RecordedReads:
    def __init__(self, on_cpu: Speak) -> None:
        self._on_cpu = on_cpu
        self._notes = functools.cache(self._record)

    def _record(self, frames: int) -> dict[Line, list[Any]]:
        notes = defaultdict(list)

        def note(line: Line, tensor: Tensor, value: Any) -> Any:
            notes[line].append(value)
            return value

        with _answering(note):
            self._on_cpu(frames)
        return notes

    @contextmanager
    def replaying(self, frames: int) -> Iterator[None]:
        """Wraps one call with this many frames. If that call has not run on the CPU yet, it does so first."""
        left = defaultdict(deque, {line: deque(values) for line, values in self._notes(frames).items()})

        def answer(line: Line, tensor: Tensor, value: Any) -> Any:
            if left[line]:
                return left[line].popleft()
            if tensor.is_cpu:
                return value
            raise RuntimeError(f"{line[0]}:{line[1]} reads from the device where the run on the CPU did not.")

        with _answering(answer):
            yield
