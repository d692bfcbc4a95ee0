"""A report or a diff as tables of text. The terminal and the HTML page show the same tables."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from npu_tts.costmodel.ranges import as_text
from npu_tts.profiler.diff import TOTAL, UNATTRIBUTED
from npu_tts.profiler.report import Report

_MOST_ROWS = 40
_UNKNOWN = "-"
_PIPE_WIDTH = 120


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]  # a column of numbers has > before its header. In a list of facts, the headers are empty
    rows: Sequence[Sequence[str]]
    note: str = ""


def printable(text: str) -> str:
    """A name from a capture may hold any character, even a terminal's escape sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def print_tables(tables: Iterable[Table], stderr: bool = False) -> None:
    console = Console(stderr=stderr, width=shutil.get_terminal_size((_PIPE_WIDTH, 0)).columns, highlight=False)
    for table in tables:
        box = rich.box.SIMPLE_HEAD if any(table.headers) else None
        grid = rich.table.Table(box=box, show_header=bool(box), show_edge=False, pad_edge=False)
        for header in table.headers:
            numeric = header.startswith(">")
            grid.add_column(
                header.lstrip(">"), justify="right" if numeric else "left", overflow="fold", no_wrap=numeric
            )
        for row in table.rows:
            grid.add_row(*(Text(printable(cell)) for cell in row))
        console.print(Text(table.title, "bold"), grid, *([Text(table.note, "dim")] if table.note else []))
        console.print()


def _formatter(spec: str, scale: float = 1) -> Callable[[Any], str]:
    return lambda value: _UNKNOWN if value is None else format(value * scale, spec)


_count, _ms, _decimal, _percent = _formatter(",.0f"), _formatter(",.3f", 1e-6), _formatter(",.3f"), _formatter(".1%")
_STAGE_COLUMNS = {
    "host_ns": ("Host ms", _ms),
    "device_ns": ("Device ms", _ms),
    "kernel_count": ("Kernels", _count),
    "operator_count": ("Operators", _count),
    "syncs": ("Syncs", _count),
    "ms_per_frame": ("ms/frame", _decimal),
    "share": ("Share", _percent),
}


def stage_table(stages: dict[str, Report], unattributed: Report, note: str = "") -> Table:
    """A column is left out if the capture has no data for it."""
    columns = {key: column for key, column in _STAGE_COLUMNS.items() if unattributed[key] is not None}
    if "kernel_count" in columns:
        columns.pop("operator_count", None)
    kept = set(sorted(stages, key=lambda name: -stages[name]["share"])[:_MOST_ROWS])
    rows = [*((name, row) for name, row in stages.items() if name in kept), (UNATTRIBUTED, unattributed)]
    if len(kept) < len(stages):
        note += f" {len(stages) - len(kept):,} smaller stages are listed only by --json."
    return Table(
        "Stages",
        ["Stage", *(f">{title}" for title, _ in columns.values())],
        [[name, *(show(row[key]) for key, (_, show) in columns.items())] for name, row in rows],
        note.strip(),
    )


def _speed_rows(report: Report) -> Iterator[tuple[str, str]]:
    unprofiled = report["unprofiled"] or {}
    for title, key, show in (("RTF", "rtf", "{:.3f}"), ("First packet", "first_packet_ms", "{:,.1f} ms")):
        if report[key] is not None:
            without = f" ({show.format(unprofiled[key])} without the profiler)" if unprofiled else ""
            yield title, show.format(report[key]) + without
    if cold := report["cold_start_seconds"]:
        phases = (f"{name.replace('_', '-')} {'not run' if s is None else f'{s:.2f} s'}" for name, s in cold.items())
        yield "Cold start", ", ".join(phases)
    if cost := report["split_cost"]:
        parts = [f"{n} more replays a frame"] if (n := cost["extra_replays_per_frame"]) is not None else []
        if cost["split_rtf"]:
            times = cost["extra_ms_per_frame"], cost["whole_rtf"], cost["split_rtf"]
            parts.append("{:+.3f} ms a frame (RTF {:.3f} whole, {:.3f} split)".format(*times))
        yield (
            "Cost of stage graphs",
            ", ".join(parts) or "not measured: record without them too, and use `profile diff`",
        )


def _device_rows(report: Report) -> Iterator[tuple[str, str]]:
    if verdict := report["verdict"]:
        kinds = ("replayed_kernels", "replayed"), ("communication_count", "communication"), ("ai_cpu_count", "AI_CPU")
        yield "Kernels", ", ".join([f"{report['kernel_count']:,}", *(f"{report[k]:,} {kind}" for k, kind in kinds)])
        for name, device in report["devices"].items():
            busy = f"{_ms(device['busy_ns'])} ms, of which computing {_ms(device['compute_busy_ns'])} ms"
            yield "Device busy" if name == "unknown" else f"Device {name} busy", busy
        text = f"{verdict['bound']}: the device has work {verdict['occupied_share']:.0%} of the time"
        if waiting := verdict.get("communication_ns"):
            text += f", and only communicates for {waiting / report['wall_ns']:.0%}"
        yield "Verdict", text
    if floor := report["bandwidth_floor"]:
        text = f"{floor['floor_ms']:.3f} ms a frame, to read {floor['bytes_per_frame'] / 1e9:.3f} GB on {floor['chip']}"
        if floor["times_floor"]:
            text += f". Its kernels take {floor['device_ms']:.3f} ms, {floor['times_floor']:.1f} times that"
        yield "Bandwidth floor", text


def _summary(report: Report) -> Table:
    about, engine = report["capture"], report["engine"]
    labels = {"level": "", "cann_version": "CANN ", "torch_npu_version": "torch-npu ", "server_stage": "server stage "}
    origin = [f"{label}{about[key]}" for key, label in labels.items() if about.get(key) is not None]
    rows = [("Capture", about["path"]), ("Read", ", ".join([*about["files"], *origin]))]
    if engine:
        rows.append(("Model", f"{engine['model']} on {engine['chip'] or engine['device']}, {engine['dtype']}"))
    recorded = [f"{_ms(report['wall_ns'])} ms"]
    recorded += [f"{report['frames']:,} frames"] if report["frames"] else []
    recorded += [f"{report['audio_seconds']:.2f} s of audio"] if report["audio_seconds"] else []
    rows += [("Recorded", ", ".join(recorded)), *_speed_rows(report), *_device_rows(report)]
    if report["consistent"] is not None:
        files = ", ".join(check["file"] for check in report["checks"] if check["agrees"] == report["consistent"])
        rows.append(("Checks", f"{'consistent' if report['consistent'] else 'INCONSISTENT'} with {files}"))
    return Table("Summary", ["", ""], rows)


def _totals(title: str, rows: list[Report]) -> Table:
    cells = [
        [row["type"], _count(row["count"]), _ms(row["total_ns"]), _ms(row["total_ns"] / row["count"] * 1e3)]
        for row in rows
    ]
    return Table(title, ["Operator", ">Count", ">Total ms", ">Mean us"], cells)


def _estimates(estimate: Report | None) -> list[Table]:
    if not estimate:
        return []
    whole: Report = estimate | {"type": TOTAL}
    rows = [
        [row["type"], _count(row["count"]), _ms(1e3 * row["measured_us"]), as_text(row["estimated_us"], factor=1e-3)]
        for row in (whole, *estimate["operators"])
    ]
    chip = estimate["chip"] + ", which is assumed (see --chip)" * estimate["chip_assumed"]
    return [Table(f"Beside the cost model, for {chip}", ["Operator", ">Count", ">Measured ms", ">Estimated ms"], rows)]


def _activity(path: Report) -> str:
    if path["kernel_count"]:
        return f"yes: {path['kernel_count']:,} kernels"
    return "chosen, but not visible in kernels" if path["active"] is None else "no"


def _fusable_row(
    operator: str, repeats: int, kernel_count: int, total_ns: int, example: list[str], **_: Any
) -> list[str]:
    return [operator, _count(repeats), _count(kernel_count), _ms(total_ns), " ".join(example)]


def report_tables(report: Report) -> list[Table]:
    note = (
        "" if report["stages_marked"] or not report["ranges"] else "No stage is marked, so the other ranges are shown."
    )
    floors = (report["bandwidth_floor"] or {}).get("stages", {})
    tables = [
        _summary(report),
        stage_table(report["stages"], report["unattributed"], note),
        Table(
            "What to do next",
            [">At most ms", "Found", "Do"],
            [[_ms(row["at_stake_ns"]), row["finding"], row["fix"]] for row in report["advice"]],
        ),
        Table(
            "Against the bandwidth floor, per frame",
            ["Stage", ">Floor ms", ">Device ms", ">Times"],
            [
                [name, _decimal(row["floor_ms"]), _decimal(row["device_ms"]), f"{row['times_floor']:.1f}"]
                for name, row in floors.items()
                if row["times_floor"]
            ],
        ),
        Table(
            "Fast paths",
            ["Path", "Active", "Chosen", "Why not a faster one"],
            [[row["name"], _activity(row), row["chosen"] or _UNKNOWN, row["reason"]] for row in report["fast_paths"]],
        ),
        _totals(f"Top operators, by {report['operators_keyed_by']}", report["operators"]),
        *_estimates(report.get("estimate")),
        _totals("AI_CPU operators", report["ai_cpu"]["types"]),
        _totals("Casts and layout changes", report["casts"]["types"] + report["layout_changes"]["types"]),
        Table(
            "Kernel sequences that a fused operator would replace",
            ["Operator", ">Repeats", ">Kernels", ">Total ms", "Example"],
            [_fusable_row(**run) for run in report["fusable"]],
        ),
    ]
    return [table for table in tables if table.rows]


def diff_tables(diff: Report) -> list[Table]:
    facts = [("A", str(diff["a"])), ("B", str(diff["b"]))]
    facts += [(key, f"{pair['a']} -> {pair['b']}") for key, pair in diff["settings"].items()]
    for title, key in (("RTF", "rtf"), ("First packet, ms", "first_packet_ms")):
        if diff[key]["change"] is not None:
            facts.append((title, f"{diff[key]['a']:,.3f} -> {diff[key]['b']:,.3f}"))
    tables = [Table("Summary", ["", ""], facts)]
    rows = [*diff["stages"].items(), (UNATTRIBUTED, diff["unattributed"]), (TOTAL, diff["total"])]
    on_device = diff["total"]["device_ns"]["change"] is not None
    measures = [
        ("wall_ns", "Wall ms", 1e-6),
        *[("host_ns", "Host ms", 1e-6), ("device_ns", "Device ms", 1e-6)] * on_device,
    ]
    for key, title, scale in (*measures, ("kernel_count", "Kernels", 1), ("syncs", "Syncs", 1)):
        digits = ",.3f" if scale < 1 else ",.2f" if diff["per_frame"] else ",.0f"
        plain, signed = _formatter(digits, scale), _formatter(f"+{digits}", scale)
        shows = {"a": plain, "b": plain, "change": signed, "ratio": _formatter(".2f")}
        if diff["total"][key]["change"] is not None:
            cells = [[name, *(show(row[key][part]) for part, show in shows.items())] for name, row in rows]
            tables.append(
                Table(f"{title}{' per frame' * diff['per_frame']}", ["Stage", ">A", ">B", ">Change", ">B/A"], cells)
            )
    return tables
