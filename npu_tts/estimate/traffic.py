"""Sends the loads of `bench` to the engine, and reads their times from the timeline."""

import copy
import functools
import gc
import random
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import psutil
import torch

from npu_tts.bench import sweep
from npu_tts.bench.embedded import Embedded
from npu_tts.bench.traces import SENTENCE_SECONDS, Json, Load, RequestTrace
from npu_tts.bench.work import ENGLISH, Workload
from npu_tts.costmodel.ranges import ENDS, ZERO, Range, total
from npu_tts.dryrun import clock, counters, keyed_counts, report, runtime
from npu_tts.engine import Engine, Synthesizer
from npu_tts.engine.synthesizer import prepare
from npu_tts.errors import InputError, NpuTtsError
from npu_tts.estimate import model, result
from npu_tts.estimate.spec import EstimateSpec
from npu_tts.estimate.timeline import Timeline
from npu_tts.models import Prompt, Request

_TEXT = " ".join(ENGLISH).replace(".", ",").replace("?", ",") * 4  # one long sentence, of which a request has a part
_TOKENS_A_SECOND, _CHARACTERS_A_SECOND = 3.3, 15  # at 150 English words a minute
_FEWEST_REQUESTS = 16  # that a load measures. It measures one for each stream if that is more
_PRECISION = {"mid": 0.05, "high": 0.15, "low": 0.15}  # of the search for the most streams, at each end of the times
_SECONDS = 100  # the search starts no load that would end later than this. It keeps the most streams that have held
_GOLDEN = 0.618034  # its multiples spread evenly, so that any few sentences in a row have all lengths


class _Sentences(Embedded):
    """Its requests have a fixed length, and a text that would take that long to speak."""

    def __init__(self, synthesizer: Synthesizer, work: Workload, seconds: tuple[float, ...]) -> None:
        super().__init__(synthesizer, work)
        self._seconds, self.partly_spoken = seconds, 0
        self.last_step: tuple[float, float] | None = None  # its start and its end, if requests were left after it

    def _step(self) -> None:
        began = self._engine.clock()
        self._engine.step()
        self.last_step = (began, self._engine.clock()) if self._engine.jobs else None

    @functools.cache  # noqa: B019  # there is one instance
    def _text(self, tenths: int) -> str:
        frontend, seconds = self._frontend, tenths / 10
        if not frontend.frames_per_token:
            return _TEXT[: round(_CHARACTERS_A_SECOND * seconds)]
        ends = accumulate(len(word) + 1 for word in _TEXT.split(" "))
        return next(
            (_TEXT[:end] for end in ends if frontend.count_tokens(_TEXT[:end]) >= _TOKENS_A_SECOND * seconds), _TEXT
        )

    def _prompt(self, index: int, **changes: Any) -> Prompt:
        given = self._seconds
        seconds = given[index % len(given)] if given else SENTENCE_SECONDS * (0.5 + index * _GOLDEN % 1)
        prompt = prepare(
            self._frontend, Request.of(self._text(max(5, round(10 * seconds))), seed=index, **self.work.settings)
        )
        share = random.Random(index).random() if index < self.partly_spoken else 1
        frames = max(1, round(share * seconds * self._engine.sample_rate / self._engine.frame_samples))
        if prompt.overhead + frames >= self._engine.buckets.capacity:
            raise InputError(f"A sentence of {seconds:.1f} s does not fit in a slot. Raise --max-length.")
        return replace(prompt, fixed_frames=frames)


class _MeteredLoad(Load):
    """Also counts what the engine does between the first measured request and the end of the last.

    The engine's own clients send between two steps. A real one sends at any time, and waits for the step in progress.
    So with a `backend`, a request counts as sent at a random moment of the step before.
    """

    def __init__(self, streams: int, count: int, skip: int, timeline: Timeline, backend: _Sentences | None) -> None:
        super().__init__(streams, count, clock=timeline.now, skip=skip)
        self._backend = backend
        self._timeline, self._reader = timeline, keyed_counts.Reader(counters.run_folder())

    def _meters(self) -> tuple[Counter[str], dict[str, Range]]:
        clock.settle()
        started = runtime.library.standin_host_ns()
        self._timeline.excuse(started)
        counts = Counter(counters.read(counters.run_folder())[0] | {"host_ns": self._timeline.measured_ns})
        times = report.times_of(self._reader.read())
        self._timeline.excuse(started)
        return counts, {key[2]: each for key, each in times.items() if key[0] == keyed_counts.OWN_TIME}

    def send(self, due: float = 0) -> RequestTrace:
        if len(self.traces) == self.skip:
            self._at_start = self._meters()
        if self._backend and self._backend.last_step and len(self.traces) >= self.skip:
            due = self._timeline.between(*self._backend.last_step, len(self.traces) * _GOLDEN % 1)
        return super().send(due)

    def at(self, end: int) -> Json:
        """The load's figures at one end of the range."""
        load, readings = copy.copy(self), self._timeline.readings
        load.traces = [
            replace(
                trace,
                sent=readings[trace.sent][end],
                packets=[(readings[arrived][end], length) for arrived, length in trace.packets],
                ended=trace.ended and readings[trace.ended][end],
            )
            for trace in self.traces
        ]
        return load.figures()

    def per_frame(self, frame_seconds: float) -> Json:
        """A frame here is one frame of audio for every stream."""
        (counts, stages), (counts_before, stages_before), figures = self._meters(), self._at_start, self.figures()
        frames = figures["throughput"] * figures["wall_s"] / self.streams / frame_seconds
        counts.subtract(counts_before)
        stages = {name: each.minus(stages_before.get(name, ZERO)).times(1e-3 / frames) for name, each in stages.items()}
        per_frame = {key: round(counts[key] / frames, 3) for key in ("host_launches", "syncs", "device_kernels")}
        return {
            "frame_ms": total(stages.values()).as_json(),
            "stages": {
                name: each.as_json() for name, each in sorted(stages.items(), key=lambda s: -s[1].mid) if each.mid
            },
            "per_frame": per_frame | {"host_ms": round(counts["host_ns"] / 1e6 / frames, 3)},
        }


def _serve(backend: _Sentences, spec: EstimateSpec, streams: int, engine: Engine, end: str) -> Json:
    """Each client begins in the middle of a sentence, which is not measured. So sentences end at all times.

    The scheduler sees the times at this `end` of the range.
    """
    backend.partly_spoken = skip = 0 if spec.sentences else streams
    count = spec.limits.count(streams) if spec.sentences else max(_FEWEST_REQUESTS, streams)
    clock.settle()
    clock.listeners[:] = [timeline := Timeline(ENDS.index(end))]
    engine.use_clock(timeline.now)
    backend.serve(load := _MeteredLoad(streams, count, skip, timeline, None if spec.sentences else backend))
    if load.errors:
        raise NpuTtsError(f"A request failed in the estimate: {load.errors[0]}")
    ends = [load.at(end) for end in range(len(ENDS))]
    return result.level(ends, spec.limits) | load.per_frame(engine.frame_samples / engine.sample_rate)


def _search(serve: Callable[[int, str], Json], levels: dict[str, dict[int, Json]], deadline: float) -> bool:
    """Finds the most streams at each end of the times. Returns False if it had to stop at the deadline."""
    last, seconds = 1, 0.0
    for end, precision in _PRECISION.items():
        seen = result.judged([*levels[end].values()], end)
        for streams in sweep.search(seen, sweep.MAX_STREAMS, precision):
            started = time.time()
            if seconds and started + seconds * max(1, streams / last) > deadline:
                return False
            serve(streams, end)
            seen[:], last, seconds = result.judged([*levels[end].values()], end), streams, time.time() - started
    return True


def simulate(spec: EstimateSpec, scratch: Path) -> Json:
    deadline = psutil.Process().create_time() + _SECONDS
    release, own = model.identify(spec.model)
    synthesizer, options = model.build(release, model.with_configs(release, own, scratch), runtime.chip, spec.options)
    engine, levels = synthesizer.engine, {end: dict[int, Json]() for end in ENDS}
    backend = _Sentences(synthesizer, Workload(settings=model.settings_for(release)), spec.sentences)
    gc.freeze()  # otherwise each collection would search the clock's record of every graph
    backend.serve(Load(1, 2))  # this encodes any clip

    def serve(streams: int, end: str = "mid") -> Json:
        if streams not in levels[end]:
            levels[end][streams] = _serve(backend, spec, streams, engine, end)
        return levels[end][streams]

    for streams in spec.limits.concurrency or [spec.streams]:
        serve(streams)
    complete = not spec.limits.concurrency and _search(serve, levels, deadline)
    memory = torch.get_device_module("npu").memory_reserved()
    return result.answer(spec, engine, options, levels, memory) | {"search_complete": complete}
