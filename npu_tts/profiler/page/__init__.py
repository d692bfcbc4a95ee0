"""A report as one self-contained HTML page. Every name from a capture is escaped."""

import base64
import hashlib
from importlib.resources import files
from itertools import cycle
from typing import Any

import jinja2
from markupsafe import Markup

from npu_tts.profiler.diff import UNATTRIBUTED
from npu_tts.profiler.report import Report
from npu_tts.profiler.tables import diff_tables, printable, report_tables

_PALETTE = (
    *("#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#2fb5b0", "#edc948"),
    *("#9c755f", "#ff9da7", "#86b6e8", "#8cd17d", "#7a5fd0", "#d37295", "#b6992d"),
)
_GREY = "#9aa0a6"


def _colours(report: Report) -> dict[str, str]:
    return dict(zip(report["stages"], cycle(_PALETTE))) | {UNATTRIBUTED: _GREY}


def _render(report: Report, **values: Any) -> str:
    script = (files(__name__) / "timeline.js").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    values |= {"warnings": report["warnings"], "colours": _colours(report), "script": Markup(script), "digest": digest}
    return environment.get_template("page.html").render(values)


def report_page(report: Report, lanes: dict[str, Any]) -> str:
    colours, rows = _colours(report), report["stages"] | {UNATTRIBUTED: report["unattributed"]}
    measures = {"Wall": "wall_ns"} | ({"Host": "host_ns", "Device": "device_ns"} if report["kernel_count"] else {})
    bars = {
        label: {name: (row[key] or 0) / max(total, report["wall_ns"]) for name, row in rows.items()}
        for label, key in measures.items()
        if (total := sum(row[key] or 0 for row in rows.values()))
    }
    timeline = lanes | {"stages": list(colours), "colours": list(colours.values())}
    return _render(report, title="npu-tts profile", tables=report_tables(report), bars=bars, timeline=timeline)


def diff_page(diff: Report) -> str:
    rows = diff["stages"] | {UNATTRIBUTED: diff["unattributed"]}
    longest = max(diff["total"]["wall_ns"][side] for side in "ab") or 1
    bars = {side.upper(): {name: row["wall_ns"][side] / longest for name, row in rows.items()} for side in "ab"}
    return _render(diff, title="npu-tts profile diff", tables=diff_tables(diff), bars=bars)
