"""Reads a Chrome trace: torch_npu's trace_view.json, msprof's msprof_*.json, or torch's own on CUDA or the CPU."""

import re
from collections.abc import Callable, Container, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from npu_tts.errors import InputError
from npu_tts.profiler.capture import NO_GRAPH, NONE, SPAN, Names, blank, columns, nanoseconds
from npu_tts.profiler.intervals import joint_key, lookup, take
from npu_tts.profiler.readers.events import Event, TraceFile
from npu_tts.profiler.readers.fields import Fields, durations, integers, number, numbers
from npu_tts.profiler.readers.timeline import POINT, Call, Timeline, call_of, is_control, is_operator

_TASK = columns("start", "end", "name", "core", "device", "stream", "graph", "connection")
_FLOW_END = columns("id", "device", "stream", "time")
_HARDWARE = re.compile(r"Ascend Hardware|Task Scheduler")  # some releases put the pid in front
_COLLECTIVES = re.compile(r"(HCCL|Communication)$")
_BATCH = 1024  # rows to convert at once, which spreads the cost of numpy's calls

Route = Callable[[Event], None]


def _connection(e: Event) -> object:
    return e.args.correlation if e.args.connection_id is None else e.args.connection_id


class _Flows:
    """The flow events of one category. Each leads from a moment on the host to a task."""

    def __init__(self) -> None:
        self.starts = Fields(POINT, integers, numbers, nanoseconds)
        self.ends = Fields(_FLOW_END, integers, numbers, numbers, nanoseconds)

    def origins(self, tasks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each task, the thread and time at which its flow starts."""
        starts, ends = self.starts.done(), self.ends.done()
        origin = _paired(starts["id"], ends["id"])
        places = joint_key(ends["device"], ends["stream"], ends["time"])
        origin = take(origin, lookup(places, joint_key(tasks["device"], tasks["stream"], tasks["start"])))
        return take(starts["thread"], origin), take(starts["time"], origin)


def _paired(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """For the id of each flow's end, the index of its start.

    An id is its task's start, so two streams can share one. Both ends are written in the same order.
    """
    if np.array_equal(starts, ends):
        return np.arange(len(ends))
    found = lookup(joint_key(starts, _repeats(starts)), joint_key(ends, _repeats(ends)))
    return np.where(found == NONE, lookup(starts, ends), found)


def _repeats(ids: np.ndarray) -> np.ndarray:
    """How often each id has come before."""
    order, counts = np.argsort(ids, kind="stable"), np.empty(len(ids), np.int64)
    ranked = ids[order]
    counts[order] = np.arange(len(ids)) - np.searchsorted(ranked, ranked)
    return counts


class _Reader:
    """Keeps what attribution needs of each event. A track's name may come after its events, so it is used last."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._tasks = Fields(_TASK, nanoseconds, durations, names.of, names.of, numbers, numbers, numbers, numbers)
        self._calls, self._enqueues = (Fields(POINT, numbers, numbers, nanoseconds) for _ in range(2))
        self._replay_calls: list[int] = []
        self._ranges, self._operators, self._marks, self._syncs = (
            Fields(SPAN, nanoseconds, durations, names.of, numbers) for _ in range(4)
        )
        self._dequeues = Fields(SPAN, nanoseconds, durations, numbers, numbers)
        self._from_torch, self._from_runtime = _Flows(), _Flows()
        self._tracks: dict[int, str] = {}
        self._labels: dict[int, str] = {}
        self._queued: set[str] = set()
        self._gpus: dict[object, object] = {}  # each one's number, by its track
        self._saw_runtime = self._by_torch = False
        self._is_operator, self._call_route = cache(is_operator), cache(self._route_of_call)
        self._cann_route = cache(self._route_of_cann_event)

    def read(self, path: Path) -> None:
        for events in (trace := TraceFile(path)):
            self._by_torch = not trace.bare
            self._take(events)
            events.clear()  # the next block then reuses their memory, which is still in the CPU's cache
            self._convert(_BATCH, path)
        self._convert(1, path)

    def _take(self, events: list[Event]) -> None:
        """This loop runs for each of tens of millions of events, so it is written out to make few calls."""
        for e in events:
            category = e.cat
            if e.ph != "X":  # it has no duration
                if category == "async_npu" or category == "HostToDevice":
                    flows = self._from_torch if category == "async_npu" else self._from_runtime
                    if e.ph == "s":
                        flows.starts.waiting.extend((hash(e.id), e.tid, e.ts))
                    elif e.ph == "f":
                        flows.ends.waiting.extend((hash(e.id), e.pid, e.tid, e.ts))
                elif e.ph == "M" and (not category or category == "__metadata"):
                    self._metadata(e)
            elif not category or category == "__metadata":  # CANN's events
                if (core := e.args.task_type) is not None:
                    self._task(e, str(core), e.args.model)
                    continue
                if e.args.event_type is not None:
                    self._marks.waiting.extend((e.ts, e.dur, e.name, e.tid))
                if route := self._cann_route(e.name):
                    route(e)
            elif category == "cpu_op" or category == "Operator":
                if self._by_torch and "::" in e.name:
                    self._operators.waiting.extend((e.ts, e.dur, e.name, e.tid))
                elif not self._is_operator(e.name):  # old releases of torch put a user's ranges here too
                    self._ranges.waiting.extend((e.ts, e.dur, e.name, e.tid))
            elif category == "enqueue":
                self._enqueues.waiting.extend((e.args.correlation_id, e.tid, e.ts))
            elif category == "dequeue":
                self._queued.add(e.name)
                self._dequeues.waiting.extend((e.ts, e.dur, e.args.correlation_id, e.tid))
            elif category == "user_annotation":
                self._ranges.waiting.extend((e.ts, e.dur, e.name, e.tid))
            elif category in ("kernel", "Kernel"):
                self._gpus[e.pid] = e.args.device
                self._task(e, "CUDA")
            elif category in ("cuda_runtime", "cuda_driver", "Runtime") and (route := self._call_route(e.name)):
                route(e)

    def _convert(self, least: int, path: Path) -> None:
        flows = self._from_torch.starts, self._from_torch.ends, self._from_runtime.starts, self._from_runtime.ends
        spans = self._ranges, self._operators, self._marks, self._syncs, self._dequeues
        try:
            for fields in (self._tasks, self._calls, self._enqueues, *spans, *flows):
                fields.convert(least)
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}.") from None

    def _metadata(self, e: Event) -> None:
        if e.name == "process_name":
            self._tracks[number(e.pid)] = str(e.args.name)
        elif e.name == "process_labels" and (label := re.fullmatch(r"[NG]PU (\d+)", str(e.args.labels))):
            self._labels[number(e.pid)] = label[1]

    def _task(self, e: Event, core: str, graph: object = NONE) -> None:
        self._tasks.waiting.extend((e.ts, e.dur, e.name, core, e.pid, e.tid, graph, _connection(e)))

    def _route_of_call(self, name: str) -> Route | None:
        self._saw_runtime = True
        return {Call.SYNC: self._sync, Call.LAUNCH: self._launch, Call.REPLAY: self._replay}.get(call_of(name))

    def _sync(self, e: Event) -> None:
        self._syncs.waiting.extend((e.ts, e.dur, e.name, e.tid))

    def _launch(self, e: Event) -> None:
        self._calls.waiting.extend((_connection(e), e.tid, e.ts))

    def _replay(self, e: Event) -> None:
        self._launch(e)
        self._replay_calls.append(number(_connection(e)))

    def _route_of_cann_event(self, name: str) -> Route | None:
        if name.startswith("hcom_"):
            return lambda e: self._task(e, "COMMUNICATION")
        return self._route_of_call(name) if "@" in name or name.startswith("acl") else None

    def timeline(self) -> Timeline:
        names, found = self._names, self._tasks.done()
        gpus = {number(pid): str(device or 0) for pid, device in self._gpus.items()}
        found = found[self._on_device_track(found, gpus)]
        found["graph"][found["graph"] == NO_GRAPH] = NONE
        tasks = blank(len(found))
        for column in ("start", "end", "name", "core", "stream", "graph"):
            tasks[column] = found[column]
        pids, track = np.unique(found["device"], return_inverse=True)
        labels = self._labels | gpus
        tasks["device"] = names.of([labels.get(pid, "") for pid in pids.tolist()])[track]
        tasks["type"] = 0
        tasks["thread"], tasks["launched"] = self._from_torch.origins(found)
        kinds, kind = np.unique(tasks["name"] << 32 | tasks["core"], return_inverse=True)
        control = [is_control(names.texts[key >> 32], names.texts[key & 0xFFFFFFFF]) for key in kinds.tolist()]

        ranges, operators = self._ranges.done(), {name.partition("@")[2] for name in self._queued}
        syncs = self._syncs.done()
        return Timeline(
            tasks,
            is_kernel=~np.array(control, bool)[kind],
            connections=found["connection"].copy(),
            calls=self._calls.done(),
            replay_calls=np.array(self._replay_calls, np.int64),
            ranges=ranges[~names.where(ranges["name"], operators.__contains__)],
            syncs=syncs if self._saw_runtime else None,
            marks=self._marks.done(),
            operators=self._operators.done(),
            enqueues=self._enqueues.done(),
            dequeues=self._dequeues.done(),
            flows=self._from_runtime.origins(found),
        )

    def _on_device_track(self, tasks: np.ndarray, gpus: Container[int]) -> np.ndarray:
        """Other tracks repeat the hardware's tasks. A collective is taken once, from its own track if there is one."""
        hardware = [pid for pid, name in self._tracks.items() if _HARDWARE.search(name) or pid in gpus]
        collectives = [pid for pid, name in self._tracks.items() if _COLLECTIVES.search(name)]
        on_hardware = np.isin(tasks["device"], hardware) | ~np.isin(tasks["device"], list(self._tracks))
        if not collectives:
            return on_hardware
        collective = self._names.where(tasks["name"], lambda name: name.startswith("hcom_"))
        return np.where(collective, np.isin(tasks["device"], collectives), on_hardware)


def read_trace(paths: Sequence[Path], names: Names) -> Timeline:
    """`paths` are the slices of one trace."""
    reader = _Reader(names)
    for path in paths:
        reader.read(path)
    return reader.timeline()
