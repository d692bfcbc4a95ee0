"""Checks and collects the notes in a capture. Keys that this release does not know are ignored."""

from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct, field

from npu_tts.profiler.capture import Capture
from npu_tts.tracing import notes

Positive = Annotated[float, Meta(gt=0)]


class OperatorChoice(Struct):
    operator: str
    implementation: str = field(name="form")
    reason: str = ""


class GraphCount(Struct):
    name: str
    graphs: int
    reason: str = ""


class Engine(Struct):
    model: str = ""
    device: str = ""
    chip: str | None = None
    dry_run: bool = False
    dtype: str = ""
    slots: int = 1
    chunk_frames: int = 1
    fused: bool = True
    int8: bool = False
    stage_graphs: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    weight_bytes: dict[str, int] = field(default_factory=dict)
    cold_start: dict[str, float | None] = field(default_factory=dict)
    operators: list[OperatorChoice] = field(default_factory=list)
    graphs: list[GraphCount] = field(default_factory=list)


class Step(Struct):
    frames: int
    rows: int
    audio_seconds: float


class Timed(Struct):
    """One request, as its caller saw it."""

    seconds: Positive
    first_packet: float
    audio_seconds: Positive

    @property
    def rtf(self) -> float:
        return self.seconds / self.audio_seconds


class Run(Struct):
    recorded: Timed | None = None
    unprofiled: Timed | None = None
    whole_graph: Timed | None = (
        None  # without the profiler and with a whole-frame graph, if the others had stage graphs
    )
    whole_graph_count: int = 0
    cold_start: dict[str, float | None] | None = None
    server_stage: int | None = None


class Facts(Struct):
    engine: Engine | None = None
    run: Run = field(default_factory=Run)
    steps: list[tuple[int, Step]] = field(default_factory=list)  # each with the time at which it ended

    @property
    def dry_run(self) -> bool:
        return bool(self.engine and self.engine.dry_run)


def facts_of(capture: Capture) -> Facts:
    ranges, facts = capture.ranges, Facts()
    inside = ranges[capture.names.where(ranges["name"], lambda name: name.startswith(notes.PREFIX))]
    timed = [(start, notes.from_name(capture.names.texts[name])) for start, _, name, _ in np.sort(inside).tolist()]
    for time, note in (*((0, note) for note in capture.notes), *timed):
        kind, values = note or ("step", {})
        try:
            if kind == "engine":
                facts.engine = msgspec.convert(values, Engine)
            elif kind == "run":
                facts.run = msgspec.convert(values, Run)
            elif kind == "step":
                facts.steps.append((time, msgspec.convert(values, Step)))
        except msgspec.ValidationError as error:
            capture.warnings.append(f"One of the recording's notes is damaged, and is left out: {error}.")
    return facts
