"""What a dry run counted and found, across all its processes."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from npu_tts.costmodel import constants
from npu_tts.costmodel.ranges import ZERO, Range, total
from npu_tts.dryrun import counters, findings, keyed_counts, summary
from npu_tts.dryrun.budget import Budget
from npu_tts.dryrun.keyed_counts import LINE, MODULE, OWN_TIME, STEP, TIME, Key
from npu_tts.dryrun.kinds import CANNOT_SEE
from npu_tts.platform.outputs import write_text

FORMAT_VERSION = 1

Entries = Sequence[tuple[Key, Sequence[int]]]
Times = dict[Key, Range]


@dataclass(frozen=True)
class Report:
    chip: str
    totals: dict[str, int]
    kernels: dict[str, int]
    findings: list[dict[str, Any]]
    steps: list[dict[str, Any]] = field(default_factory=list)
    modules: list[dict[str, Any]] = field(default_factory=list)
    budgets: list[dict[str, Any]] = field(default_factory=list)
    lines: list[dict[str, Any]] = field(default_factory=list)
    device_time: Range = ZERO

    @property
    def within_budget(self) -> bool:
        return all(budget["passed"] for budget in self.budgets)

    def _content(self) -> dict[str, Any]:
        parts = {name: getattr(self, name) for name in ("kernels", "findings", "steps", "modules", "lines", "budgets")}
        totals = self.totals | _times(self.device_time, self.totals["host_launches"], self.totals["syncs"])
        return {"version": FORMAT_VERSION, "chip": self.chip, **totals, **parts, "cannot_see": CANNOT_SEE}

    def write(self, path: Path) -> None:
        write_text(path, json.dumps(self._content(), indent=2) + "\n")

    def summary(self, status: int = 0) -> str:
        """The text for the terminal. `status` is the exit status of the command."""
        return "\n".join(summary.lines(self._content(), self.totals, status))


def _times(device: Range, launches: int, syncs: int) -> dict[str, Any]:
    """The host queues work while the device runs, so the slower of the two is the limit."""
    host = total([constants.EAGER_LAUNCH.times(launches), constants.WAIT.times(syncs)])
    limit = None if not launches else "host" if host.mid > device.mid else "device"
    return {counters.TIME: device.as_json(), "host_time_us": host.as_json(), "limit": limit}


def times_of(entries: Entries) -> Times:
    """In microseconds, summed over the processes."""
    times: Times = {}
    for key, (_, *nanoseconds) in entries:
        if key[0] in (TIME, OWN_TIME):
            times[key] = total([times.get(key, ZERO), Range(*nanoseconds).times(1e-3)])
    return times


def _steps(entries: Entries, times: Times) -> list[dict[str, Any]]:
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
    for step in steps:
        step |= _times(times.get((TIME, STEP, step["name"]), ZERO), step["host_launches"], step["syncs"])
    return sorted(steps, key=lambda step: -step["host_launches"])


def _modules(entries: Entries, times: Times) -> list[dict[str, Any]]:
    def timed(key: Key) -> dict[str, Any]:
        whole, own = (times.get((table, *key), ZERO).as_json() for table in (TIME, OWN_TIME))
        return {counters.TIME: whole, f"own_{counters.TIME}": own}

    totals: defaultdict[Key, Counter[str]] = defaultdict(Counter)
    for key, counts in entries:
        if key[0] == MODULE:
            totals[key].update(dict(zip(("calls", "host_launches", "own_launches", "syncs"), counts, strict=True)))
    ordered = sorted(totals, key=lambda key: -totals[key]["own_launches"])
    return [{"name": key[1], "class": key[2], **totals[key], **timed(key)} for key in ordered]


def _lines(times: Times) -> list[dict[str, Any]]:
    found = sorted(((time, key[2:]) for key, time in times.items() if key[:2] == (TIME, LINE)), key=lambda f: -f[0].mid)
    return [
        {"file": file, "line": line, "via": via and {"file": via, "line": via_line}, counters.TIME: time.as_json()}
        for time, (file, line, via, via_line) in found
    ]


class Reader:
    """Reads the files that a run's processes count into. It can read them again as the run goes on."""

    def __init__(self, folder: Path, chip: str, budgets: Sequence[Budget]) -> None:
        self._folder, self._chip, self._budgets = folder, chip, budgets
        self._keyed = keyed_counts.Reader(folder)

    def read(self) -> Report:
        (totals, kernels), entries = counters.read(self._folder), self._keyed.read()
        times = times_of(entries)
        steps, modules, found = _steps(entries, times), _modules(entries, times), findings.ranked(entries, times)
        verdicts = [budget.judge(totals["host_launches"], steps) for budget in self._budgets]
        whole = counters.device_time(self._folder)
        return Report(self._chip, totals, kernels, found, steps, modules, verdicts, _lines(times), whole)
