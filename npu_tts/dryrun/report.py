"""What a dry run counted and found, across all its processes."""

import json
import os
import statistics
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from npu_tts.dryrun import findings, ledger, summary
from npu_tts.dryrun.budget import Budget
from npu_tts.dryrun.kinds import CANNOT_SEE
from npu_tts.errors import NpuTtsError
from npu_tts.platform.host import DRY_RUN_VARIABLE, in_dry_run
from npu_tts.platform.outputs import write_text

FORMAT_VERSION = 1
TOTALS = ("host_launches", "replays", "device_kernels", "syncs", "cpu_fallbacks", "graphs")
COUNTERS_FILE = "counters"
STEPS_VARIABLE = "NPU_TTS_DRY_RUN_STEPS"
MODULE, STEP = "module", "step"  # tables of the ledger
_LEGEND_FILE = "legend"

Entries = Sequence[tuple[ledger.Key, Sequence[int]]]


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
        """`status` is the command's."""
        return "\n".join(summary.lines(self._content(), self.totals, status))


def _steps(entries: Entries) -> list[dict[str, Any]]:
    calls: defaultdict[str, Counter[int]] = defaultdict(Counter)  # by their number of launches
    syncs = Counter[str]()
    for key, counts in entries:
        if key[0] == STEP:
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
    totals: defaultdict[ledger.Key, Counter[str]] = defaultdict(Counter)
    for key, counts in entries:
        if key[0] == MODULE:
            totals[key].update(dict(zip(("calls", "host_launches", "own_launches", "syncs"), counts, strict=True)))
    ordered = sorted(totals, key=lambda key: -totals[key]["own_launches"])
    return [{"name": key[1], "class": key[2], **totals[key]} for key in ordered]


class Tally:
    """Reads the files that a run's processes count into."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._chip, self._kernels = json.loads((folder / _LEGEND_FILE).read_bytes())
        self._ledgers = ledger.Reader(folder)

    @classmethod
    def create(cls, folder: Path, chip: str, kernels: list[str]) -> "Tally":
        (folder / _LEGEND_FILE).write_text(json.dumps([chip, kernels]))
        (folder / COUNTERS_FILE).write_bytes(bytes(8 * (len(TOTALS) + len(kernels))))
        return cls(folder)

    def counts(self) -> tuple[dict[str, int], dict[str, int]]:
        """The totals, and the kernels."""
        counts = array("q", (self._folder / COUNTERS_FILE).read_bytes())
        kernels = Counter(dict(zip(self._kernels, counts[len(TOTALS) :], strict=True)))
        return dict(zip(TOTALS, counts, strict=False)), dict((+kernels).most_common())

    def read(self, budgets: Sequence[Budget] = ()) -> Report:
        (totals, kernels), entries = self.counts(), self._ledgers.read()
        steps = _steps(entries)
        verdicts = [budget.judge(totals["host_launches"], steps) for budget in budgets]
        return Report(self._chip, totals, kernels, findings.ranked(entries), steps, _modules(entries), verdicts)


def legend() -> tuple[str, list[str]]:
    """Inside a dry run: the chip, and the name of each counter after the totals."""
    return json.loads(Path(os.environ[DRY_RUN_VARIABLE], _LEGEND_FILE).read_bytes())


def counted_apart(folder: Path) -> dict[str, str]:
    """The variables that keep a child's work out of this run's totals. It counts into `folder`."""
    if not in_dry_run():
        return {}
    Tally.create(folder, *legend())
    return {DRY_RUN_VARIABLE: str(folder)}


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """Inside a dry run: on exit, the counter holds what the block added to each total and to each kernel's count."""
    if not in_dry_run():
        raise NpuTtsError("Launches can be counted only under `npu-tts dry-run`.")
    tally = Tally(Path(os.environ[DRY_RUN_VARIABLE]))
    added: Counter[str] = Counter()
    before = tally.counts()
    yield added
    for now, then in zip(tally.counts(), before, strict=True):
        added.update(Counter(now) - Counter(then))
