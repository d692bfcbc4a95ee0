"""The file in which the child writes what it is about to try. If it dies or hangs, the last line names the path."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

STARTING = "start"  # the path until the device is open
UNKNOWN = ""  # the path while no single one is on trial


class Disagreement(Exception):
    """A fast path gave another result than the plain one."""


@dataclass(frozen=True)
class Entry:
    path: str = STARTING
    doing: str = "starting"
    graphs: int = 0  # held so far
    outcome: str = ""  # in the last line: "passed", "wrong", "raised", or the name of one of our own errors
    message: str = ""
    passed: int = 0  # trials so far


class Journal:
    def __init__(self, file: Path) -> None:
        self._file, self.entry = file, Entry()
        self.wait: Callable[[], None] = lambda: None  # for the device

    def write(self, **changes: str | int) -> None:
        self.entry = replace(self.entry, **changes)  # type: ignore[arg-type]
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
