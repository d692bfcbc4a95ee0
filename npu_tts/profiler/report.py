"""Turns a capture into a report, which is one JSON object. docs/profiling.md explains each key."""

from typing import Any

import numpy as np

from npu_tts.platform.chips import CHIPS
from npu_tts.profiler import estimate
from npu_tts.profiler.advice import BUSY_SHARE, advise
from npu_tts.profiler.attribution import Attribution, range_totals, stage_rows
from npu_tts.profiler.capture import NONE, Capture
from npu_tts.profiler.facts import Facts, facts_of
from npu_tts.profiler.intervals import groups, union
from npu_tts.profiler.operators import Operators

VERSION = 1
COLD_START = ("load", "self_check", "capture", "warm_up")
DRY_RUN = "This is a dry run: its times are those of this CPU, and say nothing about an Ascend card."

Report = dict[str, Any]


def _kernel_totals(capture: Capture) -> Report:
    kernels, compute = capture.kernels, ~capture.is_communication()
    starts, ends = kernels["start"], kernels["end"]
    devices = {
        capture.names.texts[device] or "unknown": {
            "busy_ns": union(starts[own], ends[own]),
            "compute_busy_ns": union(starts[own[compute[own]]], ends[own[compute[own]]]),
        }
        for device, own in groups(kernels["device"])
    }
    return {
        "kernel_count": len(kernels),
        "communication_count": int((~compute).sum()),
        "linked_kernels": int((compute & (kernels["launched"] != NONE)).sum()),
        "replays": capture.replays,
        "replayed_kernels": int(((kernels["replay"] != NONE) | (kernels["graph"] != NONE)).sum()),
        "sum_ns": int((ends - starts).sum()),
        "compute_sum_ns": int((ends - starts)[compute].sum()),
        "span_ns": int(ends.max() - starts.min()) if len(kernels) else 0,
        **{key: sum(device[key] for device in devices.values()) for key in ("busy_ns", "compute_busy_ns")},
        "devices": devices,
    }


def _verdict(capture: Capture, wall: int) -> Report | None:
    """What limits the busiest device: communication that overlaps no computing, the host, or its own work.

    The gaps within a replay count as computing, because a faster host would not close them.
    """
    kernels = capture.kernels
    if not len(kernels) or not wall:
        return None
    starts, ends = kernels["start"], kernels["end"].copy()
    replayed = np.flatnonzero(kernels["replay"] != NONE)
    last = np.zeros(kernels["replay"].max() + 1, np.int64)
    np.maximum.at(last, kernels["replay"][replayed], ends[replayed])
    ends[replayed] = last[kernels["replay"][replayed]]
    own = max((own for _, own in groups(kernels["device"])), key=lambda own: union(starts[own], ends[own]))
    occupied, waiting = union(starts[own], ends[own]), 0
    if len(compute := own[~capture.is_communication()[own]]) < len(own):
        waiting = union(starts[own], kernels["end"][own]) - union(starts[compute], kernels["end"][compute])
    if occupied >= BUSY_SHARE * wall:
        bound, other_cause = "device-bound", occupied - waiting
    else:
        bound, other_cause = "host-bound", wall - occupied
    return {
        "bound": "communication-bound" if waiting > other_cause else bound,
        "occupied_share": occupied / wall,
        "idle_ns": wall - occupied,
        "communication_ns": waiting,
    }


def _floor(facts: Facts, stages: dict[str, Report], frames: int | None) -> Report | None:
    """The time that a frame would take if reading its weights at the memory's peak rate were all that it did."""
    engine = facts.engine
    bandwidth = next((chip.bandwidth for chip in CHIPS if engine and chip.soc == engine.chip), None)
    if not engine or not bandwidth or not any(engine.weight_bytes.values()):
        return None

    def against(weight_bytes: int, names: list[str]) -> Report:
        floor, busy = weight_bytes / bandwidth * 1e3, sum(stages.get(name, {}).get("device_ns") or 0 for name in names)
        measured = busy / 1e6 / frames if busy and frames else None
        ratio = measured / floor if measured and floor else None
        return {"bytes_per_frame": weight_bytes, "floor_ms": floor, "device_ms": measured, "times_floor": ratio}

    return {
        "chip": engine.chip,
        "bandwidth": bandwidth,
        **against(sum(engine.weight_bytes.values()), [*engine.weight_bytes, "frame"]),
        "stages": {name: against(size, [name]) for name, size in engine.weight_bytes.items()},
    }


def _first_packet(attribution: Attribution, facts: Facts) -> float | None:
    """The time until the first step that made audio. It is known only if the trace begins with a request."""
    stages = attribution.stages
    if "prefill" not in stages or {"frame", "chunk"}.isdisjoint(stages[stages.index("prefill") :]):
        return None
    return next(((time - attribution.window[0]) / 1e9 for time, step in facts.steps if step.audio_seconds), None)


def _speed(attribution: Attribution, facts: Facts, audio: float | None, frames: int | None) -> Report:
    run, wall = facts.run, (attribution.window[1] - attribution.window[0]) / 1e9
    first = run.recorded.first_packet if run.recorded else _first_packet(attribution, facts)
    speed: Report = {
        "rtf": run.recorded.rtf if run.recorded else wall / audio if audio else None,
        "first_packet_ms": first and first * 1e3,
        "unprofiled": run.unprofiled
        and {"rtf": run.unprofiled.rtf, "first_packet_ms": run.unprofiled.first_packet * 1e3},
    }
    cold_start = run.cold_start or (facts.engine and facts.engine.cold_start)
    speed["cold_start_seconds"] = {phase: cold_start.get(phase) for phase in COLD_START} if cold_start else None
    if facts.dry_run:
        speed = dict.fromkeys(speed)
    return speed | {"split_cost": _split_cost(facts, frames)}


def _split_cost(facts: Facts, frames: int | None) -> Report | None:
    """What one graph per stage adds to a frame. Its time is known only where both ways were run."""
    engine, run = facts.engine, facts.run
    graphs = next((count.graphs for count in engine.graphs if count.name == "frame"), 0) if engine else 0
    if not engine or not engine.stage_graphs or not graphs:
        return None
    cost: Report = dict.fromkeys(("extra_replays_per_frame", "whole_rtf", "split_rtf", "extra_ms_per_frame"))
    if run.whole_graph_count:
        cost["extra_replays_per_frame"] = graphs // run.whole_graph_count - 1
    if run.whole_graph and run.unprofiled and frames and not facts.dry_run:
        cost["whole_rtf"], cost["split_rtf"] = run.whole_graph.rtf, run.unprofiled.rtf
        cost["extra_ms_per_frame"] = (run.unprofiled.seconds - run.whole_graph.seconds) * 1e3 / frames
    return cost


def _warnings(capture: Capture, facts: Facts, report: Report) -> list[str]:
    found = [
        f"The capture is inconsistent: {check['file']} has {check['detail']}. "
        "Rows were cut or edited, or files of two runs are mixed, so the figures may be partial."
        for check in capture.checks
        if not check["agrees"]
    ]
    computed = report["kernel_count"] - report["communication_count"]
    if facts.dry_run:
        found.append(DRY_RUN)
    elif not computed and (not len(capture.operators) or (facts.engine and facts.engine.device != "cpu")):
        found.append("No kernel was recorded, so this shows only the host. The device's data may be missing.")
    elif computed and not report["linked_kernels"]:
        found.append("No kernel has a stage, because only a trace says where a kernel was launched, and none was read.")
    elif lost := int(((capture.kernels["graph"] != NONE) & (capture.kernels["launched"] == NONE)).sum()):
        found.append(f"{lost:,} kernels of graphs could not be linked to a replay's call, and stay unattributed.")
    if computed and report["replays"] and not report["replayed_kernels"]:
        found.append("Graphs were replayed, but none of their kernels was recorded. The device time shown is too low.")
    if computed and report["operators_keyed_by"] != "op type" and "CUDA" not in capture.names:
        found.append("There are no operator types, as at Level0 or in a trace alone, so kernels are grouped by name.")
    return list(dict.fromkeys([*capture.warnings, *found]))


def build(
    capture: Capture, frames: int | None = None, audio_seconds: float | None = None, chip: str | None = None
) -> tuple[Report, Attribution]:
    """`frames`, `audio_seconds` and `chip` are for a capture that does not record them."""
    facts, attribution = facts_of(capture), Attribution.of(capture)
    steps, recorded = [step for _, step in facts.steps], facts.run.recorded
    frames = frames or sum(step.frames for step in steps) or None
    audio = audio_seconds or sum(step.audio_seconds for step in steps) or (recorded.audio_seconds if recorded else None)
    *rows, rest = stage_rows(capture, attribution, frames)
    stages, operators = dict(zip(attribution.stages, rows, strict=True)), Operators(capture, attribution)
    wall, ai_cpu, engine = attribution.window[1] - attribution.window[0], operators.ai_cpu(), facts.engine
    setup = ("model", "device", "chip", "dtype", "int8", "slots", "chunk_frames", "stage_graphs", "options", "dry_run")
    report = {
        "version": VERSION,
        "capture": capture.about | {"server_stage": facts.run.server_stage},
        "engine": engine and {key: getattr(engine, key) for key in setup},
        "frames": frames,
        "batch": max((step.rows for step in steps), default=None),
        "audio_seconds": audio,
        "wall_ns": wall,
        **_speed(attribution, facts, audio, frames),
        **_kernel_totals(capture),
        "ai_cpu_count": ai_cpu["count"],
        "verdict": _verdict(capture, wall),
        "bandwidth_floor": _floor(facts, stages, frames),
        "estimate": estimate.compare(capture.shapes, (engine and engine.chip) or chip),
        "stages_marked": attribution.marked,
        "stages": stages,
        "unattributed": rest,
        "unattributed_ns": rest["device_ns"] if len(capture.kernels) else rest["wall_ns"],
        "ranges": range_totals(capture),
        "operators_keyed_by": "op type" if operators.typed else "kernel name" if len(capture.kernels) else "torch op",
        "operators": operators.top(),
        "ai_cpu": ai_cpu,
        **operators.conversions(),
        "fusable": operators.fusable(),
        "fast_paths": operators.fast_paths(facts),
        "consistent": all(check["agrees"] for check in capture.checks) if capture.checks else None,
        "checks": capture.checks,
    }
    return report | {"advice": advise(report), "warnings": _warnings(capture, facts, report)}, attribution
