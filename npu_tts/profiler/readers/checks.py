"""A capture against its own summaries. They disagree when rows were cut, or when this reader has it wrong."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from npu_tts.profiler.capture import NONE, Capture
from npu_tts.profiler.intervals import groups, totals, union
from npu_tts.profiler.readers.table import Table
from npu_tts.profiler.readers.timeline import Timeline

_STATISTICS = {"total": ("totaltime(us)",), "type": ("optype",), "count": ("count",)}
_STEPS = {"computing": ("computing",), "step": ("step",)}
_SURELY_KERNELS = ("AI_CORE", "AI_VECTOR_CORE", "AI_CPU", "MIX_AIC", "MIX_AIV")


def _check(name: str, agrees: bool, theirs: str, ours: str) -> dict[str, Any]:
    return {"file": name, "agrees": bool(agrees), "it_says": theirs, "kernels_give": ours}


def _close(a: int, b: int, count: int) -> bool:
    """The vendor's sums are of floats, and its oldest tables are rounded."""
    return abs(a - b) <= 1000 + 10 * count + max(a, b) // 1000


def against_statistics(paths: Sequence[Path], capture: Capture, compute: np.ndarray) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    total = 0
    for table in (Table(path, _STATISTICS, 3) for path in paths):
        for cells in table.batches():
            total += int(table.times(cells["total"], "total").sum())
            for kind, count in zip(cells["type"], table.times(cells["count"], "count") // 1000, strict=True):
                counts[kind.strip()] += int(count)
    texts = capture.names.texts
    ours = {texts[kind]: int(n) for kind, n in enumerate(totals(compute["type"], 1, len(texts))) if n}
    summed = int((compute["end"] - compute["start"]).sum())
    same = counts.total() == len(compute) and ("" in ours or ours == +counts) and _close(total, summed, len(compute))
    return _check(
        paths[0].name,
        same,
        f"{counts.total():,} kernels of {len(counts)} types in {total / 1e6:,.3f} ms",
        f"{len(compute):,} of {len(ours)} types in {summed / 1e6:,.3f} ms",
    )


def against_steps(paths: Sequence[Path], capture: Capture, compute: np.ndarray) -> dict[str, Any]:
    table = Table(paths[0], _STEPS, 2)
    theirs = sum(int(table.times(cells["computing"], "computing").sum()) for cells in table.batches())
    ours = sum(union(compute["start"][own], compute["end"][own]) for _, own in groups(compute["device"]))
    # Ours may be more: that file leaves out kernels that ran outside every step.
    agrees = theirs <= ours or _close(theirs, ours, len(compute))
    return _check(paths[0].name, agrees, f"{theirs / 1e6:,.3f} ms of computing", f"{ours / 1e6:,.3f} ms")


def against_timeline(path: Path, capture: Capture, timeline: Timeline, tasks_of_rows: np.ndarray) -> dict[str, Any]:
    """Only tasks that cannot be anything but kernels count as missing from the table."""
    missing = timeline.is_kernel & capture.names.where(timeline.tasks["core"], _SURELY_KERNELS.__contains__)
    missing[tasks_of_rows[tasks_of_rows != NONE]] = False
    unknown = int(np.count_nonzero((tasks_of_rows == NONE) & ~capture.is_communication()))
    theirs, ours = f"{missing.sum():,} kernels that the table lacks", f"{unknown:,} that it lacks"
    return _check(path.name, not missing.any() and not unknown, theirs, ours)
