"""Formats a report for the terminal: what to fix first, where the time goes, and whether the budgets are met."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npu_tts.costmodel.ranges import as_text
from npu_tts.dryrun.counters import TIME

Json = dict[str, Any]

_WIDTH = 116
_FINDINGS, _STEPS, _MODULES, _LINES = 12, 12, 6, 6  # rows shown; the report file has them all


def _where(place: Json) -> str:
    path = Path(place["file"].rpartition("-packages/")[2])
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{place['line']}"


def _findings(title: str, found: list[Json]) -> Iterator[str]:
    if found:
        yield f"\n{title}"
    fixes: dict[str, int] = {}
    for number, each in enumerate(found[:_FINDINGS], 1):
        cost = f", {as_text(each['time_us'], 'ms', 1e-3)}" * bool(each["cost"])
        yield f"{number:>3}. {_where(each)}: {each['kind']} x{each['count']:,}{cost}: {each['detail']}"
        if each["via"]:
            yield f"     in {_where(each['via'])}"
        first = fixes.setdefault(each["fix"], number)
        fix = each["fix"] if first == number else f"as for {first}."
        yield textwrap.fill(fix, _WIDTH, initial_indent="     Fix: ", subsequent_indent=" " * 10)
    if len(found) > _FINDINGS:
        yield f"     And {len(found) - _FINDINGS} more, which --report lists."


def _table(title: str, columns: Json, rows: list[Json], most: int) -> Iterator[str]:
    def cell(value: Any) -> str:
        return as_text(value, factor=1e-3) if isinstance(value, dict) else f"{value:,}" if type(value) is int else value

    shown = [[*columns, title], *([cell(row[key] or 0) for key in (*columns.values(), "name")] for row in rows[:most])]
    widths = [max(8, *map(len, column)) + 2 for column in zip(*shown, strict=True)][:-1]
    if rows:
        yield "\n" + "\n".join("".join(map(str.rjust, row, widths)) + f"  {row[-1]}" for row in shown)
    if len(rows) > most:
        yield " " * sum(widths) + f"  and {len(rows) - most} more, which --report lists"


def _times(report: Json) -> Iterator[str]:
    device, host = report[TIME], report["host_time_us"]
    sure = host["low"] > device["high"] or device["low"] > host["high"]
    yield (
        f"Estimated time: {as_text(device, 'ms', 1e-3)} on the device, and {as_text(host, 'ms', 1e-3)} on the host. "
        f"The {report['limit']} is {'' if sure else 'probably '}the limit."
    )


def _tables(report: Json) -> Iterator[str]:
    counts, time = {"calls": "calls", "launches": "host_launches"}, "estimated device ms"
    sizes = {"median": "median_launches", "most": "max_launches", "syncs": "syncs"}
    steps = [step for step in report["steps"] if step["host_launches"] or step["syncs"]]
    steps = [step | {"limit": step["limit"] or "-"} for step in steps]
    yield from _table("step", counts | sizes | {time: TIME, "limit": "limit"}, steps, _STEPS)
    modules = sorted(report["modules"], key=lambda module: -module[f"own_{TIME}"]["mid"])
    own = {"its own": "own_launches", "syncs": "syncs", f"its own {time}": f"own_{TIME}"}
    yield from _table("module", counts | own, modules, _MODULES)
    places = [
        line | {"name": _where(line) + (f", in {_where(line['via'])}" if line["via"] else "")}
        for line in report["lines"]
    ]
    yield from _table("line", {time: TIME}, places, _LINES)


def _verdict(budget: Json, steps: list[Json]) -> str:
    step, launches = budget["step"], budget["launches"]
    what = "the command" if step is None else f"the costliest call of the step {step!r}"
    if launches:
        state = "Within budget" if budget["passed"] else "Over budget"
        return f"{state}: {what} made {launches:,} host launches, and may make {budget['limit']:,}."
    if step is None or any(each["name"] == step for each in steps):
        return f"Budget not tested: {what} launched nothing on the NPU."
    ran = f" These ran: {', '.join(each['name'] for each in steps)}." * bool(steps)
    return f"Budget not tested: the step {step!r} never ran. Mark it with npu_tts.stage, or with --step.{ran}"


def lines(report: Json, totals: dict[str, int], status: int = 0) -> Iterator[str]:
    counts = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in totals.items())
    yield f"Dry run for {report['chip']}: {counts}."
    if report["limit"]:
        yield from _times(report)
    errors, costs, notes = ([f for f in report["findings"] if f["severity"] == s] for s in ("error", "warning", "note"))
    failed = f"failed with exit status {status}"
    if not totals["host_launches"] and status > 128:  # a signal ended it
        yield f"The command {failed} before it launched anything on the NPU. Its own message is above."
    elif not totals["host_launches"] and status:
        yield f"Nothing ran on the NPU: the command {failed} first."
    elif not totals["host_launches"]:
        yield "Nothing ran on the NPU. If the program chose the CPU, name its device, or try --cuda."
    elif not errors and not costs:
        yield f"No findings to fix, up to where the command {failed}." if status else "No findings to fix."
    yield from _findings("Fix these before you use a card:", errors)
    yield from _findings("Costs, by their estimated time on the host and the device:", costs)
    if notes:
        yield f"\nBlocking calls outside any loop, such as uploads of weights: {sum(f['count'] for f in notes):,}."
    yield from _tables(report)
    if totals["host_launches"]:
        yield "\n" + textwrap.fill(f"A dry run cannot see {'; '.join(report['cannot_see'])}.", _WIDTH)
    for budget in report["budgets"]:
        yield _verdict(budget, report["steps"])
