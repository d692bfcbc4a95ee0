"""Assigns time, kernels and syncs to stages and to ranges."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from npu_tts.profiler.capture import NONE, Capture, Names
from npu_tts.profiler.intervals import containing, covered_before, disjoint, groups, innermost, take, totals, union
from npu_tts.tracing import notes
from npu_tts.tracing.ranges import REQUEST, STAGE_PREFIX

COMMUNICATION = "(communication)"  # a row of its own, since a collective mostly waits for other cards


def named_ranges(capture: Capture) -> np.ndarray:
    ours = capture.names.where(capture.ranges["name"], lambda name: name == REQUEST or name.startswith(notes.PREFIX))
    return capture.ranges[~ours]


def outermost(spans: np.ndarray) -> np.ndarray:
    """The spans that are not nested in another span of their thread."""
    kept = [spans[:0]]
    for _, indices in groups(spans["thread"]):
        own = spans[indices]
        own = own[np.lexsort((-own["end"], own["start"]))]
        kept.append(own[disjoint(own["start"], own["end"])[0] == own["start"]])
    return np.concatenate(kept)


@dataclass
class Attribution:
    """Stages are numbered from 0 in the order of their first use. NONE is no stage."""

    stages: list[str]
    marked: bool  # False if the capture has no stage ranges, and its other ranges are used as stages
    spans: np.ndarray  # every stage range, named by its number
    flat: np.ndarray  # the same without nesting, by start
    kernels: np.ndarray  # for each of the capture's kernels, its stage
    window: tuple[int, int]  # the time to account for

    @classmethod
    def of(cls, capture: Capture) -> "Attribution":
        names, spans = capture.names, named_ranges(capture)
        marked = names.where(spans["name"], lambda name: name.startswith(STAGE_PREFIX))
        spans = spans[marked] if marked.any() else spans
        spans = spans[np.argsort(spans["start"], kind="stable")]
        stages, (used, first) = Names(), np.unique(spans["name"], return_index=True)
        numbers = {
            names.texts[name]: stages[_stage_name(names.texts[name])] - 1 for name in used[np.argsort(first)].tolist()
        }
        spans["name"] = names.map(spans["name"], numbers.__getitem__)
        spans = spans[spans["name"] != NONE]
        flat = innermost(spans)
        flat = flat[np.argsort(flat["start"], kind="stable")]
        kernels = take(flat["name"], containing(flat, capture.kernels["thread"], capture.kernels["launched"]))
        if (collective := capture.is_communication()).any():
            kernels[collective] = stages[COMMUNICATION] - 1
        return cls(stages.texts[1:], bool(marked.any()), spans, flat, kernels, _window(capture, spans))

    def at(self, spans: np.ndarray) -> np.ndarray:
        """The stage in which each of some host spans began."""
        return take(self.flat["name"], containing(self.flat, spans["thread"], spans["start"]))


def _stage_name(label: str) -> str:
    return label.removeprefix(STAGE_PREFIX) if label.startswith(STAGE_PREFIX) else re.sub(r"#\d+$", "", label)


def _window(capture: Capture, stages: np.ndarray) -> tuple[int, int]:
    requests = capture.ranges[capture.ranges["name"] == capture.names.get(REQUEST, NONE)]
    parts = [requests, stages, capture.kernels] + [capture.operators] * (not len(requests) and not len(capture.kernels))
    parts = [part for part in parts if len(part)] or [capture.ranges]
    return min(int(part["start"].min()) for part in parts), max(int(part["end"].max()) for part in parts)


def _wall(capture: Capture, attribution: Attribution) -> np.ndarray:
    """A moment counts for the stage of the running kernel. If the device is idle, it counts for the host's stage."""
    kernels, flat, size = capture.kernels, attribution.flat, len(attribution.stages)
    busy = disjoint(kernels["start"], kernels["end"])
    starts, ends = disjoint(flat["start"], flat["end"])
    idle = ends - starts - (covered_before(*busy, ends) - covered_before(*busy, starts))
    wall = totals(attribution.kernels, busy[1] - busy[0], size) + totals(flat["name"], idle, size)
    wall[NONE] = attribution.window[1] - attribution.window[0] - wall[:NONE].sum()
    return wall


def stage_rows(capture: Capture, attribution: Attribution, frames: int | None) -> list[dict[str, Any]]:
    """A row for each stage, and a last one for the rest. A value is None where the capture cannot tell."""
    size, flat, whole = len(attribution.stages), attribution.flat, attribution.window[1] - attribution.window[0]
    owners, kernels = attribution.kernels, capture.kernels
    replayed = np.flatnonzero(kernels["replay"] != NONE)
    replays = replayed[np.unique(kernels["replay"][replayed], return_index=True)[1]]
    host = totals(flat["name"], flat["end"] - flat["start"], size)
    host[NONE] = whole - union(flat["start"], flat["end"])
    on_device, syncs, operators = len(kernels) > 0, capture.syncs, outermost(capture.operators)
    table = {
        "calls": totals(attribution.spans["name"], 1, size),
        "wall_ns": _wall(capture, attribution),
        "host_ns": host if len(capture.ranges) or len(operators) else None,
        "device_ns": totals(owners, kernels["end"] - kernels["start"], size) if on_device else None,
        "kernel_count": totals(owners, 1, size) if on_device else None,
        "operator_count": totals(attribution.at(operators), 1, size) if len(operators) else None,
        "replays": totals(attribution.kernels[replays], 1, size) if on_device else None,
        "syncs": None if syncs is None else totals(attribution.at(_within(syncs, attribution.window)), 1, size),
    }
    rows = [{key: None if sums is None else int(sums[i]) for key, sums in table.items()} for i in range(size + 1)]
    return [with_shares(row, whole, frames) for row in rows]


def _within(spans: np.ndarray, window: tuple[int, int]) -> np.ndarray:
    return spans[(spans["end"] >= window[0]) & (spans["start"] <= window[1])]


def with_shares(row: dict[str, Any], whole: int, frames: int | None) -> dict[str, Any]:
    wall = row["wall_ns"]
    return row | {"ms_per_frame": wall / 1e6 / frames if frames else None, "share": wall / whole if whole else 0.0}


def range_totals(capture: Capture) -> dict[str, dict[str, int]]:
    """For each range's name, the kernels that its thread launched in it. Nested ranges are included."""
    ranges, size = named_ranges(capture), len(capture.names.texts)
    kernels = capture.kernels[["start", "end", "thread", "launched"]]
    linked = np.flatnonzero((kernels["launched"] != NONE) & ~capture.is_communication())
    by_thread = dict(groups(kernels["thread"][linked]))
    counts, sums = np.zeros((2, size), np.int64)
    for thread, indices in groups(ranges["thread"]):
        own = linked[by_thread.get(thread, [])]
        own = own[np.argsort(kernels["launched"][own], kind="stable")]
        times = kernels["launched"][own]
        so_far = np.concatenate([[0], np.cumsum(kernels["end"][own] - kernels["start"][own])])
        spans = ranges[indices]
        spans = spans[np.argsort(spans["start"], kind="stable")]
        for name, same in groups(spans["name"]):  # a range inside one of the same name must not count twice
            starts, ends = disjoint(spans["start"][same], spans["end"][same])
            first, last = np.searchsorted(times, starts), np.searchsorted(times, ends)
            counts[name] += (last - first).sum()
            sums[name] += (so_far[last] - so_far[first]).sum()
    shown = np.flatnonzero(counts) if len(kernels) else np.unique(ranges["name"])
    return {
        capture.names.texts[name]: {"kernel_count": int(counts[name]), "sum_ns": int(sums[name])}
        for name in shown[np.argsort(-sums[shown], kind="stable")]
    }
