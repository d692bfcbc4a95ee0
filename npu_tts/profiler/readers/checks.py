"""Compares a capture with its own summary files. They disagree if rows were cut, or if our reader has a fault."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npu_tts.profiler.capture import NONE, Capture
from npu_tts.profiler.intervals import groups, totals, union
from npu_tts.profiler.readers.table import CsvTable
from npu_tts.profiler.readers.timeline import Timeline

_STATISTICS = {"total": ("totaltime(us)",), "type": ("optype",), "count": ("count",)}
_STEPS = {"computing": ("computing",), "step": ("step",)}
_SURELY_KERNELS = ("AI_CORE", "AI_VECTOR_CORE", "AI_CPU", "MIX_AIC", "MIX_AIV")


def _check(name: str, agrees: bool, detail: str) -> dict[str, Any]:
    return {"file": name, "agrees": bool(agrees), "detail": detail}


def _close(a: int, b: int, count: int) -> bool:
    """The profiler's sums are of floats, and its oldest tables are rounded."""
    return abs(a - b) <= 1000 + 10 * count + max(a, b) // 1000


def against_statistics(paths: Sequence[Path], capture: Capture, compute: np.ndarray) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    total = 0
    for table in (CsvTable(path, _STATISTICS, 3) for path in paths):
        for cells in table.batches():
            total += int(table.times(cells["total"], "total").sum())
            for kind, count in zip(cells["type"], table.times(cells["count"], "count") // 1000, strict=True):
                counts[kind.strip()] += int(count)
    texts = capture.names.texts
    ours = {texts[kind]: int(n) for kind, n in enumerate(totals(compute["type"], 1, len(texts))) if n}
    summed = int((compute["end"] - compute["start"]).sum())
    odd = [] if "" in ours else [kind for kind in counts | Counter(ours) if counts[kind] != ours.get(kind, 0)]
    detail = f"{counts.total():,} kernels in {total / 1e6:,.3f} ms, "
    detail += f"where {len(compute):,} in {summed / 1e6:,.3f} ms were read"
    detail += f" ({counts[odd[0]]:,} of {odd[0]!r}, not {ours.get(odd[0], 0):,})" if odd else ""
    return _check(
        paths[0].name, counts.total() == len(compute) and not odd and _close(total, summed, len(compute)), detail
    )


def against_steps(paths: Sequence[Path], capture: Capture, compute: np.ndarray) -> dict[str, Any] | None:
    table = CsvTable(paths[0], _STEPS, 2)
    theirs = sum(int(table.times(cells["computing"], "computing").sum()) for cells in table.batches())
    ours = sum(union(compute["start"][own], compute["end"][own]) for _, own in groups(compute["device"]))
    # Our sum may be larger, because that file leaves out kernels that ran outside every step.
    agrees = theirs <= ours or _close(theirs, ours, len(compute))
    detail = f"{theirs / 1e6:,.3f} ms of computing, where {ours / 1e6:,.3f} ms were read"
    return _check(paths[0].name, agrees, detail) if theirs else None


def against_timeline(path: Path, capture: Capture, timeline: Timeline, tasks_of_rows: np.ndarray) -> dict[str, Any]:
    """A task counts as missing from the table only if it is certainly a kernel."""
    missing = timeline.is_kernel & capture.names.where(timeline.tasks["core"], _SURELY_KERNELS.__contains__)
    missing[tasks_of_rows[tasks_of_rows != NONE]] = False
    unknown = int(np.count_nonzero((tasks_of_rows == NONE) & ~capture.is_communication()))
    detail = f"{missing.sum():,} kernels that the table lacks, and lacks {unknown:,} of the table's"
    return _check(path.name, not missing.any() and not unknown, detail)
