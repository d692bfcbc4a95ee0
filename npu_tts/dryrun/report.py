"""What a dry run counted and found, across all its processes."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from npu_tts.dryrun import counters, findings, keyed_counts, summary
from npu_tts.dryrun.budget import Budget
from npu_tts.dryrun.kinds import CANNOT_SEE
from npu_tts.platform.outputs import write_text

FORMAT_VERSION = 1

Entries = Sequence[tuple[keyed_counts.Key, Sequence[int]]]


@dataclass(frozen=True)
class Report:
    chip: str
    totals: dict[str, int]
    kernels: dict[str, int]
    findings: list[dict[str, Any]]
    steps: list[dict[str, Any]] = field(default_factory=list)
    modules: list[dict[str, Any]] = field(default_factory=list)
    budgets: list[dict[str, Any]] = field(default_factory=list)

    @property
    def within_budget(self) -> bool:
        return all(budget["passed"] for budget in self.budgets)

    def _content(self) -> dict[str, Any]:
        parts = {name: getattr(self, name) for name in ("kernels", "findings", "steps", "modules", "budgets")}
        return {"version": FORMAT_VERSION, "chip": self.chip, **self.totals, **parts, "cannot_see": CANNOT_SEE}

    def write(self, path: Path) -> None:
        write_text(path, json.dumps(self._content(), indent=2) + "\n")

    def summary(self, status: int = 0) -> str:
        """The text for the terminal. `status` is the exit status of the command."""
        return "\n".join(summary.lines(self._content(), self.totals, status))


def _steps(entries: Entries) -> list[dict[str, Any]]:
    calls: defaultdict[str, Counter[int]] = defaultdict(Counter)  # by their number of launches
    syncs = Counter[str]()
    for key, counts in entries:
        if key[0] == keyed_counts.STEP:
            calls[key[1]][key[2]] += counts[0]
            syncs[key[1]] += counts[1]
    steps: list[dict[str, Any]] = [
        {
            "name": name,
            "calls": sizes.total(),
            "host_launches": sum(size * count for size, count in sizes.items()),
            "median_launches": statistics.median_low(sizes.elements()),
            "max_launches": max(sizes),
            "syncs": syncs[name],
        }
        for name, sizes in calls.items()
    ]
    return sorted(steps, key=lambda step: -step["host_launches"])


def _modules(entries: Entries) -> list[dict[str, Any]]:
    totals: defaultdict[keyed_counts.Key, Counter[str]] = defaultdict(Counter)
    for key, counts in entries:
        if key[0] == keyed_counts.MODULE:
            totals[key].update(dict(zip(("calls", "host_launches", "own_launches", "syncs"), counts, strict=True)))
    ordered = sorted(totals, key=lambda key: -totals[key]["own_launches"])
    return [{"name": key[1], "class": key[2], **totals[key]} for key in ordered]


class Reader:
    """Reads the files that a run's processes count into. It can read them again as the run goes on."""

    def __init__(self, folder: Path, chip: str, budgets: Sequence[Budget]) -> None:
        self._folder, self._chip, self._budgets = folder, chip, budgets
        self._keyed = keyed_counts.Reader(folder)

    def read(self) -> Report:
        (totals, kernels), entries = counters.read(self._folder), self._keyed.read()
        steps = _steps(entries)
        verdicts = [budget.judge(totals["host_launches"], steps) for budget in self._budgets]
        return Report(self._chip, totals, kernels, findings.ranked(entries), steps, _modules(entries), verdicts)
