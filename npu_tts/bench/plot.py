"""Draws a result: four figures against the number of streams."""

import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from npu_tts.bench import text
from npu_tts.bench.traces import Json
from npu_tts.errors import InputError
from npu_tts.platform.outputs import whole_file
from npu_tts.tracing import facts

_FORMATS = (".png", ".svg", ".pdf")
COLOURS = ("#0072b2", "#d55e00")  # distinct to colour-blind readers too
_CHINESE_FONTS = ("CJK", "Source Han", "WenQuanYi", "Hei")  # for a label, where the host has one
_PANELS = {  # for each figure: its title, and the factor from the result's unit to the plot's
    "throughput": ("Audio seconds per second", 1),
    "rtf": ("RTF: wall time over audio time", 1),
    "first_packet_s": ("First packet, ms", 1000),
    "gap_s": ("Playback gaps in a request, ms", 1000),
}


def check(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise InputError(f"A plot is one of {', '.join(_FORMATS)}, and {path} is not.")
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("A plot needs matplotlib. Install it, or npu-tts's `plot` extra.")


def _curves(axes: Any, key: str, name: str, levels: list[Json], colour: str) -> None:
    levels = [level for level in levels if level[key] is not None]
    streams, style = [level["streams"] for level in levels], {"color": colour, "markersize": 4, "clip_on": False}
    if key == "throughput":
        axes.plot(streams, [level[key] for level in levels], "o-", **style)
        return
    for statistic, line in (("median", "o-"), ("p95", "^--")):
        values = [_PANELS[key][1] * level[key][statistic] for level in levels]
        axes.plot(streams, values, line, label=f"{name}, {statistic}", **style)


def finish_axes(axes: Any, title: str, most_streams: int) -> None:
    ticks = [2**power for power in range(most_streams.bit_length())]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(str, ticks))
    axes.set(xlim=(0.85, most_streams * 1.18), ylim=(0, axes.get_ylim()[1] * 1.05), xlabel="Concurrent streams")
    axes.set_title(title, loc="left", fontsize="medium")
    axes.minorticks_off()
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)


def _panel(axes: Any, key: str, result: Json, judged: bool) -> None:
    runs, (title, unit) = result["runs"], _PANELS[key]
    for (name, run), colour in zip(runs.items(), COLOURS, strict=False):
        _curves(axes, key, name, run["levels"], colour)
    if judged and (limit := 1 if key == "rtf" else result["plan"].get(f"max_{key}")):
        axes.axhline(unit * limit, color="0.35", linestyle=":", label="limit")
    finish_axes(axes, title, max((level["streams"] for run in runs.values() for level in run["levels"]), default=1))
    if not judged:
        middle = {"ha": "center", "va": "center", "transform": axes.transAxes}
        axes.text(0.5, 0.5, "dry run: not a card's times", color="0.7", fontsize="x-large", rotation=20, **middle)


def save(result: Json, path: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would look for a display

    first = next(iter(result["runs"].values()))
    judged = first["evidence"] != facts.DRY_RUN
    figure = Figure(figsize=(10, 7), layout="constrained")
    panels = figure.subplots(2, 2).ravel()
    for axes, key in zip(panels, _PANELS, strict=True):
        _panel(axes, key, result, judged)
    lines = result["label"], text.subject(first), text.answer(first) if judged else text.DRY_RUN_WARNING
    write(figure, panels[1], lines, path, result.get("request", "npu-tts"))


def write(figure: Any, with_legend: Any, lines: Iterable[str | None], path: Path, request: str) -> None:
    from matplotlib.font_manager import get_font_names

    fonts = ["sans-serif", *(name for name in get_font_names() if any(mark in name for mark in _CHINESE_FONTS))]
    figure.suptitle("\n".join(filter(None, lines)), parse_math=False, family=fonts)
    figure.legend(*with_legend.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    with whole_file(path) as file:
        made_by = {"Creator": request}  # all three formats have this field
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120, bbox_inches="tight", metadata=made_by)
