"""Reads what torch_npu, msprof and torch export. It needs neither torch nor CANN, and writes nothing."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from npu_tts.errors import InputError
from npu_tts.profiler.capture import Capture
from npu_tts.profiler.readers import checks
from npu_tts.profiler.readers.database import read_database
from npu_tts.profiler.readers.layout import Layout, find
from npu_tts.profiler.readers.shapes import read_shapes
from npu_tts.profiler.readers.table import infer_graphs, read_kernels
from npu_tts.profiler.readers.timeline import Timeline
from npu_tts.profiler.readers.trace import read_trace
from npu_tts.tracing import notes

T = TypeVar("T")

_ENOUGH_SHAPES = 100_000  # kernels to compare with the cost model. A longer capture repeats them


class _Attempts:
    """Collects errors. Most data is in two files, so one unreadable file gives only a warning if the other is good."""

    def __init__(self) -> None:
        self.errors: list[InputError] = []
        self.read: list[Path] = []

    def __call__(self, paths: list[Path], read: Callable[[list[Path]], T]) -> T | None:
        if not paths:
            return None
        try:
            result = read(paths)
        except InputError as error:
            self.errors.append(error)
            return None
        self.read += paths
        return result


def _profiler_info(root: Path) -> dict[str, Any]:
    for path in sorted(root.glob("profiler_info*.json")):
        try:
            info = json.loads(path.read_bytes())
            level = info["config"]["experimental_config"]["_profiler_level"]
        except (ValueError, KeyError, TypeError, RecursionError):
            continue
        return {"level": level, **{key: info[key] for key in ("cann_version", "torch_npu_version") if info.get(key)}}
    return {}


def _timeline(layout: Layout, capture: Capture, attempt: _Attempts, has_table: bool) -> Timeline | None:
    """Without a table the database is tried first, since a trace has no operator types."""
    sources: list[tuple[list[Path], Callable[[list[Path]], Timeline]]] = [
        (layout.traces, lambda paths: read_trace(paths, capture.names)),
        (layout.databases[:1], lambda paths: read_database(paths[0], capture.names)),
    ]
    for paths, read in sources if has_table else reversed(sources):
        if timeline := attempt(paths, read):
            timeline.link(capture.names)
            return timeline
    return None


def read_capture(path: Path) -> Capture:
    """Raises InputError with the cause, if the files cannot give correct figures."""
    layout, capture, attempt = find(path), Capture(), _Attempts()
    table = attempt(layout.tables, lambda paths: read_kernels(paths, capture))
    timeline = _timeline(layout, capture, attempt, table is not None)
    if table is not None:
        capture.kernels, capture.shapes = table, read_shapes(layout.tables, _ENOUGH_SHAPES)
    if timeline:
        capture.ranges, capture.operators = timeline.ranges, timeline.operators
        capture.syncs, capture.replays = timeline.syncs, timeline.replays
        if table is None:
            capture.kernels = timeline.tasks[timeline.is_kernel]
        else:
            capture.checks.append(
                checks.against_timeline(attempt.read[-1], capture, timeline, timeline.annotate(table))
            )
    elif table is not None:
        infer_graphs(table, capture.names)
    del timeline, table
    if attempt.errors and not len(capture.kernels):
        raise attempt.errors[0]
    if not (len(capture.kernels) or len(capture.ranges) or len(capture.operators)):
        raise InputError(f"{path} holds no kernel, operator or range. Was anything run while it was recorded?")
    capture.kernels = capture.kernels[np.argsort(capture.kernels["start"], kind="stable")]
    capture.about = {"path": str(path), "files": [file.name for file in attempt.read], **_profiler_info(layout.root)}
    capture.notes = attempt(list(layout.root.glob(notes.FILE)), lambda paths: notes.read_file(paths[0])) or []

    compute = capture.kernels[["start", "end", "type", "device"]][~capture.is_communication()]
    for paths, check in ((layout.statistics, checks.against_statistics), (layout.steps, checks.against_steps)):
        if result := attempt(paths, lambda paths, check=check: check(paths, capture, compute)):  # type: ignore[misc]
            capture.checks.append(result)
    capture.warnings += [*layout.warnings, *(f"One file was left out. {error}" for error in attempt.errors)]
    return capture
