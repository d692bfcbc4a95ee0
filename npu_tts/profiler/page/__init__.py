"""A report as one HTML page that needs nothing else. Names from a capture are only ever text in it."""

import base64
import hashlib
import json
from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from typing import Any

from npu_tts.profiler.diff import UNATTRIBUTED
from npu_tts.profiler.report import Report
from npu_tts.profiler.tables import Table, diff_tables, report_tables
from npu_tts.profiler.terminal import printable

_PALETTE = (
    *("#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#2fb5b0", "#edc948"),
    *("#9c755f", "#ff9da7", "#86b6e8", "#8cd17d", "#7a5fd0", "#d37295", "#b6992d"),
)
_GREY = "#9aa0a6"
_TIMELINE = """<section><h2>Timeline</h2>
<p class="controls"><button id="in">Zoom in</button><button id="out">Zoom out</button><button id="fit">Fit</button>
<span id="range"></span><span class="note">Drag or use the arrow keys to move; Ctrl and the wheel, or + and -, to zoom.
</span></p><canvas id="timeline" tabindex="0" role="img" aria-label="Stages over time, on the host and the device">
</canvas><p id="detail" aria-live="polite"></p></section>"""


def _text(text: str) -> str:
    return escape(printable(text))


def _colours(stages: Sequence[str]) -> dict[str, str]:
    return {name: _PALETTE[i % len(_PALETTE)] for i, name in enumerate(stages)} | {UNATTRIBUTED: _GREY}


def _cell(text: str, header: str, colour: str | None) -> str:
    chip = f'<i style="background:{colour}"></i>' if colour else ""
    parts = _text(text).split("`") if header == "Do" else [_text(text)]  # only our own words are marked up
    marked = "".join(f"<code>{part}</code>" if i % 2 else part for i, part in enumerate(parts))
    return f'<td class="n">{marked}</td>' if header.startswith(">") else f"<td>{chip}{marked}</td>"


def _table(table: Table, colours: dict[str, str], above: str = "") -> str:
    head = "".join(f'<th class="{"n" * h.startswith(">")}">{_text(h.lstrip(">"))}</th>' for h in table.headers)
    body = "".join(
        "<tr>"
        + "".join(
            _cell(text, h, colours.get(text) if h == "Stage" else None)
            for text, h in zip(row, table.headers, strict=True)
        )
        + "</tr>"
        for row in table.rows
    )
    grid = f"<table><thead><tr>{head}</tr></thead>" if any(table.headers) else '<table class="facts">'
    note = f'<p class="note">{_text(table.note)}</p>' if table.note else ""
    grid = f'<div class="wide">{grid}<tbody>{body}</tbody></table></div>'
    return f"<section><h2>{_text(table.title)}</h2>{above}{grid}{note}</section>"


def _bar(label: str, parts: dict[str, float], whole: float, colours: dict[str, str]) -> str:
    pieces = "".join(
        f'<span style="width:{value / whole:.3%};background:{colours[name]}" title="{_text(name)}">'
        f"{_text(name) if value > 0.07 * whole else ''}</span>"
        for name, value in parts.items()
        if value > whole / 10_000
    )
    return f'<div class="bar"><b>{label}</b><div>{pieces}</div></div>'


def _page(title: str, warnings: list[str], sections: Sequence[str], data: dict[str, Any] | None = None) -> str:
    style, script = ((files(__name__) / name).read_text(encoding="utf-8") for name in ("page.css", "timeline.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    payload = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    scripts = f'<script type="application/json" id="data">{payload}</script><script>{script}</script>' if data else ""
    alerts = "".join(f'<p class="warning">{_text(warning)}</p>' for warning in warnings)
    return (
        f'<!doctype html><html lang="en"><head><meta charset="utf-8"><title>{title}</title>'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{style}</style></head>'
        f"<body><h1>{title}</h1>{alerts}{''.join(sections)}{scripts}</body></html>\n"
    )


def report_page(report: Report, lanes: dict[str, Any]) -> str:
    colours, rows = _colours(list(report["stages"])), report["stages"] | {UNATTRIBUTED: report["unattributed"]}

    def bars() -> Iterator[str]:
        measures = {"Wall": "wall_ns"} | ({"Host": "host_ns", "Device": "device_ns"} if report["kernel_count"] else {})
        for label, key in measures.items():
            if whole := sum((parts := {name: row[key] or 0 for name, row in rows.items()}).values()):
                yield _bar(label, parts, max(whole, report["wall_ns"]), colours)

    summary, stages, *others = report_tables(report)
    sections = [_table(summary, {}), _table(stages, colours, "".join(bars())), _TIMELINE]
    sections += [_table(table, colours) for table in others]
    data = lanes | {"stages": list(colours), "colours": list(colours.values())}
    return _page("npu-tts profile", report["warnings"], sections, data)


def diff_page(diff: Report) -> str:
    colours, rows = _colours(list(diff["stages"])), diff["stages"] | {UNATTRIBUTED: diff["unattributed"]}
    longest = max(diff["total"]["wall_ns"][side] for side in "ab") or 1
    bars = "".join(
        _bar(side.upper(), {name: row["wall_ns"][side] for name, row in rows.items()}, longest, colours)
        for side in "ab"
    )
    sections = [_table(table, colours, bars * (place == 1)) for place, table in enumerate(diff_tables(diff))]
    return _page("npu-tts profile diff", diff["warnings"], sections)
