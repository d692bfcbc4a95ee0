"""The data of the page's timeline: one lane for each host thread and each device. Its size is limited."""

from typing import Any

import numpy as np

from npu_tts.profiler.attribution import Attribution
from npu_tts.profiler.capture import NONE, Capture, Names
from npu_tts.profiler.intervals import disjoint, groups
from npu_tts.profiler.tables import printable

MOST_BLOCKS = 30_000  # in all lanes of one kind
MOST_LANES = 8
_MOST_CHARACTERS = 120


def _blocks(spans: np.ndarray, stages: np.ndarray, labels: np.ndarray, most: int) -> list[np.ndarray]:
    """The start, length, stage, label, count and busy time of each block.

    If there are more than `most` spans, neighbours merge into one block, which is named after the middle one.
    """
    starts, ends, first = spans["start"], spans["end"], np.arange(len(spans))
    if len(spans) <= most:
        return [starts, ends - starts, stages, labels, np.ones_like(first), ends - starts]
    starts, ends = disjoint(starts, ends)
    slots = (starts - starts[0]) // ((ends[-1] - starts[0]) // most + 1)
    first = np.flatnonzero(np.diff(slots, prepend=NONE))
    counts = np.diff(first, append=len(spans))
    middle = first + counts // 2
    lengths = ends[first + counts - 1] - starts[first]
    return [starts[first], lengths, stages[middle], labels[middle], counts, np.add.reduceat(ends - starts, first)]


def lanes(capture: Capture, attribution: Attribution) -> dict[str, Any]:
    """Times are microseconds from the start. The number after the last stage's means no stage."""
    begin, end = attribution.window
    flat, kernels, texts, shown = attribution.flat, capture.kernels, capture.names.texts, Names()
    result = []
    kinds = (
        ("Host", flat, flat["thread"], flat["name"], np.zeros(len(flat), np.int64)),
        ("Device", kernels, kernels["device"], attribution.kernels, kernels["name"]),
    )
    for kind, spans, owners, stages, labels in kinds:
        found = sorted(groups(owners), key=lambda group: -len(group[1]))[:MOST_LANES]
        for owner, own in found:
            timed = spans[["start", "end"]][own] if len(found) > 1 else spans
            start, length, stage, label, count, busy = _blocks(
                timed, stages[own], labels[own], MOST_BLOCKS // len(found)
            )
            suffix = texts[owner] if kind == "Device" else f"thread {owner}" * (len(found) > 1)
            result.append(
                {
                    "title": printable(f"{kind} {suffix}".strip()),
                    "start": ((start - begin) / 1e3).tolist(),
                    "length": (length / 1e3).tolist(),
                    "stage": (stage % (len(attribution.stages) + 1)).tolist(),
                    "label": [shown[printable(texts[name][:_MOST_CHARACTERS])] for name in label.tolist()],
                    "count": count.tolist(),
                    "fill": (busy / length.clip(min=1)).round(2).tolist(),
                }
            )
    return {"length": max(end - begin, 1) / 1e3, "lanes": result, "labels": shown.texts}
