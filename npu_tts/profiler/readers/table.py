"""Reads the CSV tables of an export, as the profiler wrote them or as a spreadsheet saved them again."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from operator import itemgetter
from pathlib import Path
from typing import TextIO

import numpy as np

from npu_tts.errors import InputError
from npu_tts.platform.text import open_text
from npu_tts.profiler.capture import KERNEL, NO_GRAPH, NONE, Capture, Names, blank, nanoseconds
from npu_tts.profiler.intervals import groups, joint_key

Headers = Mapping[str, tuple[str, ...]]  # each column's names in the various releases, lower case and without spaces

KERNEL_HEADERS: Headers = {
    "start": ("starttime(us)", "taskstarttime(us)", "taskstarttime"),
    "duration": ("duration(us)", "taskduration(us)"),
    "name": ("name", "opname"),
    "type": ("type", "optype"),
    "core": ("acceleratorcore", "tasktype"),
    "device": ("device_id", "deviceid"),
    "stream": ("streamid",),
    "graph": ("modelid",),
}
_BATCH = 1000  # rows. More leave the CPU's cache
_HEADER_WITHIN = 30  # lines
_MAX_HEADER = 1 << 16  # characters
_ORIGINAL = "Use the file as the profiler wrote it, or the capture's whole folder."
_NUMBER = re.compile(r"\d+([.,]\d*)?([eE][-+]?\d+)?")


class CsvTable:
    """Finds its columns by name. The file must have the first `required` columns of `headers`."""

    def __init__(self, path: Path, headers: Headers, required: int) -> None:
        self.path, self._headers, self._required = path, headers, list(headers)[:required]
        self.found: dict[str, str] = {}  # the name that each column has here
        self._marks: dict[str, set[str]] = {}

    def batches(self) -> Iterator[dict[str, Sequence[str]]]:
        """The cells of many rows at a time, by column. Blank rows and repeated headers are left out."""
        with open_text(self.path.open("rb"), "replace") as file:
            self._delimiter, header, places = self._find_header(file)
            pick, width = itemgetter(*places), len(header)
            while not header[width - 1].strip():
                width -= 1
            rows = csv.reader(file, delimiter=self._delimiter, skipinitialspace=True, strict=True)
            title = pick(header)

            def cells() -> Iterator[tuple[str, ...]]:
                for row in rows:
                    whole = len(row) == width or (len(row) > width and not "".join(row[len(header) :]).strip())
                    if whole and row[places[0]].strip():
                        if (picked := pick(row)) != title:
                            yield picked
                    elif "".join(row).strip():
                        raise InputError(
                            f"Data row {rows.line_num} of {self.path} has {sum(map(bool, row))} values for {width} "
                            f"columns, so the file was cut short or edited. {_ORIGINAL}"
                        )

            remaining = cells()
            try:
                while batch := list(islice(remaining, _BATCH)):
                    yield dict(zip(self.found, zip(*batch, strict=True), strict=True))
            except csv.Error as error:
                raise InputError(f"{self.path} is cut short or damaged at data row {rows.line_num}: {error}.") from None

    def _find_header(self, file: TextIO) -> tuple[str, list[str], list[int]]:
        for _ in range(_HEADER_WITHIN):
            line = file.readline(_MAX_HEADER).replace("\0", "")
            for delimiter in ",;\t|":
                header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                keys = ["".join(cell.split()).lower().replace("μ", "u").replace("µ", "u") for cell in header]
                found = {
                    column: present[0]
                    for column, names in self._headers.items()
                    if (present := [name for name in names if name in keys])
                }
                if all(column in found for column in self._required):
                    self.found = found
                    return delimiter, header, [keys.index(name) for name in found.values()]
        wanted = ", ".join(self._headers[column][0] for column in self._required)
        raise InputError(f"{self.path} has no header row with the columns {wanted}. {_ORIGINAL}")

    def times(self, cells: Sequence[str], column: str) -> np.ndarray:
        """Converts microseconds to nanoseconds. N/A gives NONE."""
        text = "".join(cells)
        marks = self._marks.setdefault(column, set())
        marks.update(mark for mark in ".," if mark in text)
        if len(marks) > 1:
            example = next((cell for cell in cells if "," in cell), cells[0])
            raise InputError(
                f"The {column} column of {self.path} mixes points and commas, as in {example.strip()!r}, so a "
                f"spreadsheet has grouped its digits. {_ORIGINAL}"
            )
        if "," not in marks and "-" not in text:
            with suppress(ValueError):
                return nanoseconds(cells)
        return np.array([self._time(cell.strip(), column) for cell in cells], np.int64)

    def _time(self, cell: str, column: str) -> int:
        if cell == "N/A":
            return NONE
        if _NUMBER.fullmatch(cell) and not (self._delimiter == "," and re.fullmatch(r"\d{1,3},\d{3}", cell)):
            with suppress(ValueError):
                return int(nanoseconds([cell.replace(",", ".")])[0])
        raise InputError(f"{self.path} has {cell[:40]!r} as a {column}, which is not a valid time. {_ORIGINAL}")


def _ids(cells: Sequence[str]) -> np.ndarray:
    """Ids repeat, so each distinct cell is parsed once."""
    digits = {cell: re.fullmatch(r"\s*(\d{1,18})(?:[.,]0*)?\s*", cell) for cell in set(cells)}
    values = {cell: int(match[1]) if match else NONE for cell, match in digits.items()}
    return np.fromiter(map(values.__getitem__, cells), np.int64, len(cells))


def _looks_like_nanoseconds(table: CsvTable, cells: Sequence[str]) -> bool:
    """Before the start column had a unit, it held whole nanoseconds, or else microseconds with decimals."""
    return table.found["start"] == "taskstarttime" and not re.search("[.,]", "".join(cells))


def _starts(table: CsvTable, cells: Sequence[str], in_nanoseconds: bool) -> np.ndarray:
    text = "".join(cells)
    if "e" in text.lower() and (power := re.search(r"[eE][-+]?\d", text)):
        raise _rounded(table.path, next((cell for cell in cells if power[0] in cell), cells[0]))
    if in_nanoseconds:
        if not _looks_like_nanoseconds(table, cells):
            raise InputError(
                f"Only later start times of {table.path} have decimals, so their unit is unclear. {_ORIGINAL}"
            )
        return table.times([f"{cell}e-3" if cell.isdecimal() else cell for cell in map(str.strip, cells)], "start")
    starts = table.times(cells, "start")
    coarse = len(starts) > 1 and starts.min() >= 10**18 and not (starts % 10_000).any()
    if coarse and "".join(text.split()).isdecimal():
        raise _rounded(table.path, cells[0])
    return starts


def _read_one(path: Path, capture: Capture) -> Iterator[np.ndarray]:
    untimed, in_nanoseconds = 0, None
    for cells in (table := CsvTable(path, KERNEL_HEADERS, 3)).batches():
        if in_nanoseconds is None:
            in_nanoseconds = _looks_like_nanoseconds(table, cells["start"])
        rows = blank(len(cells["start"]))
        rows["start"] = _starts(table, cells["start"], in_nanoseconds)
        durations = table.times(cells["duration"], "duration")
        rows["end"] = rows["start"] + durations
        for column in ("name", "type", "core"):
            rows[column] = capture.names.of(cells[column]) if column in cells else 0
        for column in cells.keys() & {"stream", "graph", "device"}:
            rows[column] = _ids(cells[column])
        rows["device"] = capture.names.of_numbers(rows["device"])
        rows["graph"][rows["graph"] == NO_GRAPH] = NONE
        timed = rows[(rows["start"] != NONE) & (durations != NONE)]
        untimed += len(rows) - len(timed)
        yield timed
    if untimed:
        capture.warnings.append(f"{untimed} rows of {path.name} have no time, and are left out.")


def _rounded(path: Path, example: str) -> InputError:
    return InputError(
        f"The start times in {path} were rounded, as in {example.strip()}. A spreadsheet keeps only 15 of their 19 "
        f"digits, which loses the order and overlap of kernels. {_ORIGINAL}"
    )


def read_kernels(paths: Sequence[Path], capture: Capture) -> np.ndarray:
    """The rows of kernel_details.csv, or of every slice of an op_summary."""
    kernels = np.concatenate([np.empty(0, KERNEL), *(rows for path in paths for rows in _read_one(path, capture))])
    if len(kernels) > 2 and not (kernels["start"] % 50).any():
        capture.warnings.append(
            f"The start times in {paths[0].name} are rounded, as in exports of 2023 or by a spreadsheet. Counts and "
            "sums hold, but busy time may be off by that rounding for each kernel."
        )
    return kernels


def infer_graphs(kernels: np.ndarray, names: Names) -> None:
    """Finds the graph of each replayed Triton kernel, for a table that has no trace.

    Such a kernel has no Model ID in the table, but it runs on its graph's stream. The stream's id may be reused for
    eager work, so the nearest rows with a known origin, on both sides of the kernel, must belong to a graph.
    """
    if (kernels["graph"] == NONE).all():
        return
    can_tell = (kernels["graph"] != NONE) | names.where(kernels["name"], lambda name: name.startswith("aclnn"))
    for _, own in groups(joint_key(kernels["device"], kernels["stream"])):
        own = own[np.argsort(kernels["start"][own], kind="stable")]
        told, untold = np.flatnonzero(can_tell[own]), np.flatnonzero(~can_tell[own])
        if len(told) and kernels["stream"][own[0]] != NONE:
            graphs, place = kernels["graph"][own[told]], np.searchsorted(told, untold)
            before, after = graphs.take(place - 1, mode="clip"), graphs.take(place, mode="clip")
            kernels["graph"][own[untold]] = np.where(after == NONE, NONE, before)
