"""Compares two reports, stage by stage."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from npu_tts.errors import InputError
from npu_tts.platform.text import open_text
from npu_tts.profiler.readers import read_capture
from npu_tts.profiler.report import VERSION, Report, build

UNATTRIBUTED = "(unattributed)"
TOTAL = "(total)"
_COMPARED = ("wall_ns", "host_ns", "device_ns", "kernel_count", "syncs")
_MAX_REPORT_BYTES = 64 << 20


class _Row(msgspec.Struct):
    wall_ns: int
    host_ns: int | None
    device_ns: int | None
    kernel_count: int | None
    syncs: int | None


class _Saved(msgspec.Struct):
    """The parts of a report that a comparison reads."""

    version: int
    capture: dict[str, Any]
    engine: dict[str, Any] | None
    frames: int | None
    rtf: float | None
    first_packet_ms: float | None
    stages: dict[str, _Row]
    unattributed: _Row
    warnings: list[str]


def report_of(path: Path) -> Report:
    """`path` is a capture, or a file that `report --json` wrote."""
    if path.is_file() and path.stat().st_size < _MAX_REPORT_BYTES:
        with open_text(path.open("rb"), "replace") as file:
            text = file.read()
        if text.lstrip().startswith("{") and '"unattributed_ns"' in text and '"traceEvents"' not in text:
            try:
                saved = msgspec.json.decode(text, type=_Saved)
            except (msgspec.DecodeError, RecursionError) as error:
                raise InputError(f"{path} is not a whole report: {error}.") from None
            if saved.version != VERSION:
                raise InputError(f"{path} is a report of version {saved.version}. Report its capture again.")
            return msgspec.to_builtins(saved)
    return build(read_capture(path))[0]


def _rows(report: Report) -> dict[str, Mapping[str, Any]]:
    rows = {**report["stages"], UNATTRIBUTED: report["unattributed"]}
    known = [key for key in _COMPARED if report["unattributed"][key] is not None]
    return rows | {
        TOTAL: dict.fromkeys(_COMPARED) | {key: sum(row[key] or 0 for row in rows.values()) for key in known}
    }


def _change(a: float | None, b: float | None) -> dict[str, float | None]:
    known = a is not None and b is not None
    return {
        "a": a,
        "b": b,
        "change": (b or 0) - (a or 0) if known else None,
        "ratio": (b or 0) / a if known and a else None,
    }


def compare(a: Report, b: Report) -> Report:
    """Compares per frame if both reports know their number of frames. A missing stage counts as 0."""
    per_frame = bool(a["frames"] and b["frames"])
    sides = [(_rows(report), report["frames"] if per_frame else 1) for report in (a, b)]

    def values(name: str, key: str) -> list[float | None]:
        return [
            None if rows[TOTAL][key] is None else (rows.get(name, {}).get(key) or 0) / count for rows, count in sides
        ]

    names = (*dict.fromkeys([*a["stages"], *b["stages"]]), UNATTRIBUTED, TOTAL)
    stages = {name: {key: _change(*values(name, key)) for key in _COMPARED} for name in names}
    warnings = [f"{side}: {warning}" for side, report in (("A", a), ("B", b)) for warning in report["warnings"]]
    if not per_frame:
        warnings.append(
            "A capture lacks its number of frames, so whole recordings are compared. Their lengths may differ."
        )
    if ("frame" in a["stages"] and "frame" in b["stages"]) and a["stages"].keys() != b["stages"].keys():
        warnings.append("The runs have different stages. A whole-frame graph counts all its time under `frame`.")
    engines = [report["engine"] or {} for report in (a, b)]
    return {
        "version": VERSION,
        "a": a["capture"].get("path"),
        "b": b["capture"].get("path"),
        "per_frame": per_frame,
        "settings": {
            key: {"a": engines[0].get(key), "b": engines[1].get(key)}
            for key in engines[0] | engines[1]
            if engines[0].get(key) != engines[1].get(key)
        },
        **{key: _change(a[key], b[key]) for key in ("rtf", "first_packet_ms")},
        "total": stages.pop(TOTAL),
        "unattributed": stages.pop(UNATTRIBUTED),
        "stages": stages,
        "warnings": warnings,
    }
