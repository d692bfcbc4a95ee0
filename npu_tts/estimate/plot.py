"""Draws an estimate: first packet and gaps against the number of streams, each with its range."""

from pathlib import Path

from npu_tts.bench import plot as bench
from npu_tts.bench.traces import Json
from npu_tts.costmodel.ranges import ENDS
from npu_tts.estimate import text

_PANELS = {"first_packet_ms": "Estimated first packet, p95, ms", "gap_ms": "Estimated gaps in a request, p95, ms"}
_ABOVE_LIMIT = 4  # an overloaded device's times would flatten all the others


def save(found: Json, path: Path, request: str) -> None:
    from matplotlib.figure import Figure

    figure, streams = Figure(figsize=(10, 4.5), layout="constrained"), [each["streams"] for each in found["levels"]]
    for axes, (key, title) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
        low, mid, high = ([each[f"{key}_p95"][end] for each in found["levels"]] for end in ENDS)
        axes.plot(streams, mid, "o-", color=bench.COLOURS[0], markersize=4, label="estimate")
        axes.fill_between(streams, low, high, color=bench.COLOURS[0], alpha=0.2, linewidth=0, label="its range")
        axes.axhline(limit := found["limits"][key], color="0.35", linestyle=":", label="limit")
        axes.set_ylim(0, max(1.2 * high[0], min(_ABOVE_LIMIT * limit, max(limit, *high))))
        bench.finish_axes(axes, title, streams[-1])
    bench.write(figure, axes, [text.subject(found), text.capacity(found), text.WARNING], path, request)
