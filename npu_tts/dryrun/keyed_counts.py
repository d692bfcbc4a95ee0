"""Counts for findings, steps, modules and lines. They are in mapped files, so they outlast a killed process.

Each process has two files. One holds its keys, as a line of JSON each. The other holds a row of counts for each key.
"""

import json
import mmap
import os
import tempfile
import threading
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npu_tts.dryrun.counters import run_folder

Key = tuple[Any, ...]

STEPS_VARIABLE = "NPU_TTS_DRY_RUN_STEPS"  # the names given to --step
FINDING, MODULE, STEP, LINE = "finding", "module", "step", "line"  # the first item of a key
# One of these before such a key gives the row of its time: a count, then the three ends of the range in nanoseconds.
# OWN_TIME leaves out inner steps or modules.
TIME, OWN_TIME = "time", "own time"
OWN_TRANSFER = "own transfer"  # a key which says that the program imports transfer_to_npu by itself
WIDTH = 4  # counts in a row
_ROWS = 2048  # that are mapped at a time
_BYTES = 8 * WIDTH * _ROWS


class _Writer:
    def __init__(self) -> None:
        self.rows: dict[Key, memoryview] = {}
        self._lock = threading.Lock()
        self._keys: Path | None = None

    def add(self, key: Key) -> memoryview:
        with self._lock:
            if key not in self.rows:
                try:
                    self.rows[key] = self._new_row(key)
                except FileNotFoundError:  # a process that outlived its run
                    return memoryview(array("q", [0] * WIDTH))
            return self.rows[key]

    def _new_row(self, key: Key) -> memoryview:
        if self._keys is None:
            handle, name = tempfile.mkstemp(".keys", dir=run_folder())
            os.close(handle)
            self._keys = Path(name)
        page, row = divmod(len(self.rows), _ROWS)
        if not row:
            with self._keys.with_suffix(".counts").open("a+b") as file:
                file.truncate((page + 1) * _BYTES)
                self._page = memoryview(mmap.mmap(file.fileno(), _BYTES, offset=page * _BYTES)).cast("q")
        with self._keys.open("a") as keys:
            keys.write(json.dumps(key) + "\n")
        return self._page[row * WIDTH : (row + 1) * WIDTH]


_writer = _Writer()
os.register_at_fork(after_in_child=_writer.__init__)  # type: ignore[misc]


def row(*key: Any) -> memoryview:
    """This process's counts for a key. Add to them in place."""
    return _writer.rows.get(key) or _writer.add(key)


class Reader:
    """Reads the counts of all the processes of a run."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known: dict[Path, tuple[int, list[Key]]] = {}

    def _rows(self, path: Path) -> Iterator[tuple[Key, "array[int]"]]:
        read_up_to, keys = self._known.get(path, (0, []))
        with path.open("rb") as file:
            file.seek(read_up_to)
            lines = [line for line in file if line.endswith(b"\n")]
        keys += (tuple(json.loads(line)) for line in lines)
        self._known[path] = read_up_to + sum(map(len, lines)), keys
        counts = array("q", path.with_suffix(".counts").read_bytes() if keys else b"")
        return ((key, counts[number * WIDTH : (number + 1) * WIDTH]) for number, key in enumerate(keys))

    def read(self) -> list[tuple[Key, "array[int]"]]:
        """A key comes once for each process that counted under it."""
        return [entry for path in sorted(self._folder.glob("*.keys")) for entry in self._rows(path) if entry[1][0]]
