"""What every reader produces. Events are rows of int64 arrays, so that millions fit, and times are nanoseconds."""

from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np

from npu_tts.costmodel.measured import Measured

NONE = -1  # in any column: not known
NO_GRAPH = 0xFFFFFFFF  # CANN's model id of a task that was launched by itself. 0 is a graph's


def columns(*names: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in names])


# `name`, `type`, `core` and `device` are indices into the capture's Names. `thread` and `launched` say where the host
# was when it launched the kernel, or the replay that the kernel was part of. `replay` numbers those.
KERNEL = columns("start", "end", "name", "type", "core", "device", "stream", "graph", "thread", "launched", "replay")
SPAN = columns("start", "end", "name", "thread")


class Rows:
    """A growing array. `add` takes a tuple of one row's values."""

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype, self._values = dtype, array("q")
        self.add = self._values.extend

    def add_columns(self, *values: np.ndarray) -> None:
        self._values.frombytes(np.column_stack(values).astype(np.int64, copy=False).tobytes())

    def done(self) -> np.ndarray:
        """The rows, in the same memory. This object is empty afterwards."""
        values, self._values = self._values, array("q")
        self.add = self._values.extend
        return np.frombuffer(values, self._dtype) if values else np.empty(0, self._dtype)


def blank(count: int, dtype: np.dtype = KERNEL) -> np.ndarray:
    return np.full(count * dtype.itemsize // 8, NONE, np.int64).view(dtype)


class Names(dict[str, int]):
    """Numbers each text as it is first looked up. Texts that stand for a missing value all get 0."""

    def __init__(self) -> None:
        super().__init__({"": 0, "N/A": 0})
        self.texts = [""]

    def __missing__(self, text: str) -> int:
        if (bare := text.strip()) != text:
            self[text] = self[bare]
        else:
            self[text] = len(self.texts)
            self.texts.append(text)
        return self[text]

    def of(self, texts: Sequence[str]) -> np.ndarray:
        return np.fromiter(map(self.__getitem__, texts), np.int64, len(texts))

    def of_numbers(self, ids: np.ndarray) -> np.ndarray:
        distinct, places = np.unique(ids, return_inverse=True)
        return self.of(["" if number == NONE else str(number) for number in distinct.tolist()])[places]

    def where(self, column: np.ndarray, test: Callable[[str], object]) -> np.ndarray:
        """A mask of the values in `column` whose text passes `test`."""
        return self.map(column, lambda text: bool(test(text))).astype(bool)

    def map(self, column: np.ndarray, convert: Callable[[str], int]) -> np.ndarray:
        """`convert` of each value's text, called once for each distinct one."""
        table = np.zeros(len(self.texts), np.int64)
        used = np.flatnonzero(np.bincount(column))
        table[used] = [convert(self.texts[index]) for index in used]
        return table[column]


_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)


def _exactly(microseconds: Any) -> int:
    try:
        value = Decimal(microseconds)
        if value.is_finite() and abs(value) < 4 * 10**15:
            return round(value.scaleb(3))
    except (TypeError, ArithmeticError):
        pass
    raise ValueError(f"{microseconds!r:.40} is not a time")


def nanoseconds(microseconds: Sequence[Any]) -> np.ndarray:
    """Converts text or whole numbers. A float would round a timestamp to 0.25 us, and a kernel may last 1 us."""
    count = len(microseconds)
    with suppress(TypeError, UnicodeError):
        text = " ".join(microseconds).encode() + b" "
        shape = text.translate(_DIGITS_TO_ZERO, b"\t")
        # The usual case: each number has three decimals and nothing else but digits, so its digits are nanoseconds.
        if shape.count(b".000 ") == count and shape.count(b"0") == len(shape) - 2 * count:
            times = np.fromstring(text.replace(b".", b""), np.int64, sep=" ")
            if len(times) == count and times.max() < 4 * 10**18:  # one that overflows is read as the largest int64
                return times
    return np.fromiter(map(_exactly, microseconds), np.int64, len(microseconds))


@dataclass
class Capture:
    names: Names = field(default_factory=Names)
    kernels: np.ndarray = field(default_factory=lambda: blank(0))  # by start; without copies and control tasks
    ranges: np.ndarray = field(default_factory=lambda: blank(0, SPAN))  # on the host, notes included
    operators: np.ndarray = field(default_factory=lambda: blank(0, SPAN))  # on the host; only from torch's own traces
    syncs: np.ndarray | None = None  # host calls that block; None if the runtime's calls were not recorded
    replays: int = 0
    shapes: list[Measured] = field(default_factory=list)  # of its first kernels, if a table has them
    notes: list[tuple[str, dict[str, Any]]] = field(default_factory=list)  # those kept beside the capture
    about: dict[str, Any] = field(default_factory=dict)  # its path, files, level and versions
    checks: list[dict[str, Any]] = field(default_factory=list)  # against the capture's own summaries
    warnings: list[str] = field(default_factory=list)

    def is_communication(self) -> np.ndarray:
        kernels, names = self.kernels, self.names
        named = names.where(kernels["name"], lambda name: name.startswith(("hcom_", "nccl")))
        return named | names.where(kernels["core"], lambda core: core.upper() in ("HCCL", "COMMUNICATION"))
