"""The file in which the child writes what it is about to try. If it dies or hangs, the last line names the path."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

STARTING = "start"  # the path until the device is open
COMPILING = "static kernels"
UNKNOWN = ""  # the path while no single one is on trial


class Disagreement(Exception):
    """A fast path gave another result than the plain one."""


@dataclass(frozen=True)
class Entry:
    path: str = STARTING
    doing: str = "starting"
    graphs: int = 0  # held so far
    outcome: str = ""  # in the last line: "passed", "again", "wrong", "raised", or the name of one of our own errors
    message: str = ""
    passed: int = 0  # trials so far
    # The last line of a child that has passed has its results.
    picks: dict[str, dict[str, str]] = field(default_factory=dict)
    function: str = ""  # the graphed function that runs most often
    step_us: float = 0  # the geometric mean over its buckets, if it was timed
    uses_triton: bool = False


class Journal:
    def __init__(self, file: Path) -> None:
        self._file, self.entry = file, Entry()
        self.wait: Callable[[], None] = lambda: None  # for the device

    def write(self, **changes: Any) -> None:
        self.entry = replace(self.entry, **changes)
        with self._file.open("a") as file:
            file.write(json.dumps(asdict(self.entry)) + "\n")

    @contextmanager
    def trial(self, path: str, doing: str) -> Iterator[None]:
        """A device reports an error late, so both ends wait for it. After an error, `path` stays in the last line."""
        outer = self.entry
        self.wait()
        self.write(path=path, doing=doing)
        yield
        self.wait()
        self.write(path=outer.path, doing=outer.doing, passed=self.entry.passed + 1)


def last_entry(file: Path) -> Entry:
    lines = file.read_text().split("\n")[:-1]  # a line that is still being written has no end
    return Entry(**json.loads(lines[-1])) if lines else Entry()
