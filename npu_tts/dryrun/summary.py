"""Formats a report for the terminal: what to fix first, where the launches are, and whether the budgets are met."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]

_WIDTH = 116
_FINDINGS, _STEPS, _MODULES = 12, 12, 6  # rows shown; the report file has them all


def _where(place: Json) -> str:
    path = Path(place["file"].rpartition("-packages/")[2])
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{place['line']}"


def _findings(title: str, found: list[Json]) -> Iterator[str]:
    if found:
        yield f"\n{title}"
    fixes: dict[str, int] = {}
    for number, each in enumerate(found[:_FINDINGS], 1):
        cost = f", cost {each['cost']:,}" * bool(each["cost"])
        yield f"{number:>3}. {_where(each)}: {each['kind']} x{each['count']:,}{cost}: {each['detail']}"
        if each["via"]:
            yield f"     in {_where(each['via'])}"
        first = fixes.setdefault(each["fix"], number)
        fix = each["fix"] if first == number else f"as for {first}."
        yield textwrap.fill(fix, _WIDTH, initial_indent="     Fix: ", subsequent_indent=" " * 10)
    if len(found) > _FINDINGS:
        yield f"     And {len(found) - _FINDINGS} more, which --report lists."


def _table(title: str, columns: Json, rows: list[Json], most: int) -> Iterator[str]:
    if rows:
        yield "\n" + "".join(f"{heading:>10}" for heading in columns) + f"  {title}"
    for row in rows[:most]:
        yield "".join(f"{row[key]:>10,}" for key in columns.values()) + f"  {row['name']}"
    if len(rows) > most:
        yield " " * 10 * len(columns) + f"  and {len(rows) - most} more, which --report lists"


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
    yield from _findings("Costs, the highest first (a launch counts 1 and a wait 10; these are not times):", costs)
    if notes:
        yield f"\nBlocking calls outside any loop, such as uploads of weights: {sum(f['count'] for f in notes):,}."
    steps = {"calls": "calls", "launches": "host_launches", "median": "median_launches", "most": "max_launches"}
    yield from _table(
        "step", steps | {"syncs": "syncs"}, [s for s in report["steps"] if s["host_launches"] or s["syncs"]], _STEPS
    )
    modules = {"calls": "calls", "launches": "host_launches", "its own": "own_launches", "syncs": "syncs"}
    yield from _table("module", modules, report["modules"], _MODULES)
    if totals["host_launches"]:
        yield "\n" + textwrap.fill(f"A dry run cannot see {'; '.join(report['cannot_see'])}.", _WIDTH)
    for budget in report["budgets"]:
        yield _verdict(budget, report["steps"])
