"""Reads a Chrome trace: torch_npu's trace_view.json, msprof's msprof_*.json, or torch's own on CUDA or the CPU."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from npu_tts.errors import InputError
from npu_tts.profiler.capture import NO_GRAPH, NONE, SPAN, Names, Rows, blank, columns, nanoseconds
from npu_tts.profiler.intervals import joint_key, lookup, take
from npu_tts.profiler.readers.events import Event, TraceFile
from npu_tts.profiler.readers.timeline import POINT, Call, Timeline, call_of, is_control, is_operator

_TASK = columns("start", "end", "name", "core", "device", "stream", "graph", "connection")
_FLOW_END = columns("id", "device", "stream", "time")
_HARDWARE = re.compile(r"Ascend Hardware|Task Scheduler")  # some releases put the pid in front
_COLLECTIVES = re.compile(r"(HCCL|Communication)$")

Events = list[Event]  # all of one kind. Converting them column by column is several times faster than one by one
Route = Callable[[Events], None]


def _number(value: Any) -> int:
    """An id as an int64. Their encoding has changed between releases, so any that is not a plain number is hashed."""
    if value in (None, "N/A"):
        return NONE
    return int(value) if re.fullmatch(r"-?[0-9]{1,18}", str(value)) else hash(str(value))


def _numbers(values: list[Any]) -> np.ndarray:
    with suppress(TypeError, ValueError, OverflowError):
        if (numbers := np.array(values, np.int64)).max(initial=0) < 10**18 and numbers.ndim == 1:
            return numbers
    return np.fromiter(map(_number, values), np.int64, len(values))


def _threads(events: Events) -> np.ndarray:
    return _numbers([e.tid for e in events])


def _starts(events: Events) -> np.ndarray:
    return nanoseconds([e.ts for e in events])


def _intervals(events: Events) -> tuple[np.ndarray, np.ndarray]:
    starts, lengths = _starts(events), np.array([e.dur for e in events]) * 1000
    if not (abs(lengths) < 1e17).all():
        raise ValueError("a duration is not a time")
    return starts, starts + np.rint(lengths.clip(min=0)).astype(np.int64)  # torch gives -1 to what never ended


def _connections(events: Events) -> np.ndarray:
    return _numbers([e.args.correlation if e.args.connection_id is None else e.args.connection_id for e in events])


class _Flows:
    """The flow events of one category. Each leads from a moment on the host to a task."""

    def __init__(self) -> None:
        self._starts, self._ends = Rows(POINT), Rows(_FLOW_END)

    def start(self, events: Events) -> None:
        self._starts.add_columns(np.array([hash(e.id) for e in events]), _threads(events), _starts(events))

    def end(self, events: Events) -> None:
        ids, tracks = np.array([hash(e.id) for e in events]), _numbers([e.pid for e in events])
        self._ends.add_columns(ids, tracks, _threads(events), _starts(events))

    def origins(self, tasks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each task, the thread and time at which its flow starts."""
        starts, ends = self._starts.done(), self._ends.done()
        # An id is its task's start, so two streams can share one. Both ends are written in the same order.
        start_keys, end_keys = (joint_key(side["id"], _repeats(side["id"])) for side in (starts, ends))
        origin = lookup(start_keys, end_keys)
        origin = np.where(origin == NONE, lookup(starts["id"], ends["id"]), origin)
        places = joint_key(ends["device"], ends["stream"], ends["time"])
        origin = take(origin, lookup(places, joint_key(tasks["device"], tasks["stream"], tasks["start"])))
        return take(starts["thread"], origin), take(starts["time"], origin)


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
        self._tasks, self._calls, self._enqueues = Rows(_TASK), Rows(POINT), Rows(POINT)
        self._ranges, self._operators, self._marks, self._syncs, self._dequeues = (Rows(SPAN) for _ in range(5))
        self._replay_calls: list[int] = []
        self._from_torch, self._from_runtime = _Flows(), _Flows()
        self._tracks: dict[int, str] = {}
        self._labels: dict[int, str] = {}
        self._queued: set[str] = set()
        self._gpus: dict[int, str] = {}
        self._saw_runtime = self._by_torch = False
        self._is_operator, self._call_of = cache(is_operator), cache(call_of)
        spans: dict[str | None, Route] = {
            "user_annotation": partial(self._spans, self._ranges),
            "enqueue": self._enqueue,
            "dequeue": self._dequeue,
            **dict.fromkeys(("cpu_op", "Operator"), self._host_operators),
            **dict.fromkeys(("cuda_runtime", "cuda_driver", "Runtime"), self._runtime_calls),
            **dict.fromkeys(("kernel", "Kernel"), self._cuda_kernels),
        }
        self._routes: dict[str | None, dict[str, Route]] = {  # by category, then by phase
            **{category: {"X": route} for category, route in spans.items()},
            **{category: {"X": self._uncategorised, "M": self._metadata} for category in (None, "", "__metadata")},
            "async_npu": {"s": self._from_torch.start, "f": self._from_torch.end},
            "HostToDevice": {"s": self._from_runtime.start, "f": self._from_runtime.end},
        }

    def read(self, path: Path) -> None:
        for events in (trace := TraceFile(path)):
            self._by_torch = not trace.bare
            categories = defaultdict(list)
            for event in events:
                categories[event.cat].append(event)
            try:
                for category, found in categories.items():
                    for phase, route in self._routes.get(category, {}).items():
                        if alike := [event for event in found if event.ph == phase]:
                            route(alike)
            except ValueError as error:
                raise InputError(f"{path} is damaged: {error}.") from None

    def _metadata(self, events: Events) -> None:
        for e in events:
            if e.name == "process_name":
                self._tracks[_number(e.pid)] = str(e.args.name)
            elif e.name == "process_labels" and (label := re.fullmatch(r"[NG]PU (\d+)", str(e.args.labels))):
                self._labels[_number(e.pid)] = label[1]

    def _named(self, events: Events) -> np.ndarray:
        return self._names.of([e.name for e in events])

    def _spans(self, rows: Rows, events: Events) -> None:
        if events:
            rows.add_columns(*_intervals(events), self._named(events), _threads(events))

    def _host_operators(self, events: Events) -> None:
        if self._by_torch:
            self._spans(self._operators, [e for e in events if "::" in e.name])
            events = [e for e in events if "::" not in e.name]  # old releases put a user's ranges here too
        self._spans(self._ranges, [e for e in events if not self._is_operator(e.name)])

    def _enqueue(self, events: Events) -> None:
        self._enqueues.add_columns(_numbers([e.args.correlation_id for e in events]), _threads(events), _starts(events))

    def _dequeue(self, events: Events) -> None:
        self._queued.update(e.name for e in events)
        ids = _numbers([e.args.correlation_id for e in events])
        self._dequeues.add_columns(*_intervals(events), ids, _threads(events))

    def _runtime_calls(self, events: Events) -> None:
        self._saw_runtime |= bool(events)
        calls = defaultdict(list)
        for event in events:
            calls[self._call_of(event.name)].append(event)
        self._spans(self._syncs, calls[Call.SYNC])
        self._replay_calls += _connections(calls[Call.REPLAY]).tolist()
        launches = calls[Call.LAUNCH] + calls[Call.REPLAY]
        self._calls.add_columns(_connections(launches), _threads(launches), _starts(launches))

    def _uncategorised(self, events: Events) -> None:
        """CANN writes its events without a category."""
        tasks = [e for e in events if e.args.task_type is not None]
        others = [e for e in events if e.args.task_type is None and e.name not in ("Computing", "Free")]
        self._add_tasks(tasks, [str(e.args.task_type) for e in tasks], _numbers([e.args.model for e in tasks]))
        collectives = [e for e in others if e.name.startswith("hcom_")]
        self._add_tasks(collectives, ["COMMUNICATION"] * len(collectives))
        self._spans(self._marks, [e for e in others if e.args.event_type is not None])
        self._runtime_calls([e for e in others if "@" in e.name or e.name.startswith("acl")])

    def _cuda_kernels(self, events: Events) -> None:
        self._gpus |= {_number(pid): str(device or 0) for pid, device in {(e.pid, e.args.device) for e in events}}
        self._add_tasks(events, ["CUDA"] * len(events))

    def _add_tasks(self, events: Events, cores: list[str], graphs: np.ndarray | None = None) -> None:
        if events:
            graphs = np.full(len(events), NONE) if graphs is None else np.where(graphs == NO_GRAPH, NONE, graphs)
            place = _numbers([e.pid for e in events]), _threads(events)
            kind = self._named(events), self._names.of(cores)
            self._tasks.add_columns(*_intervals(events), *kind, *place, graphs, _connections(events))

    def timeline(self) -> Timeline:
        names, found = self._names, self._tasks.done()
        found = found[self._on_device_track(found)]
        tasks = blank(len(found))
        for column in ("start", "end", "name", "core", "stream", "graph"):
            tasks[column] = found[column]
        pids, track = np.unique(found["device"], return_inverse=True)
        tasks["device"] = np.array(
            [names[(self._labels | self._gpus).get(pid, "")] for pid in pids.tolist()], np.int64
        )[track]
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

    def _on_device_track(self, tasks: np.ndarray) -> np.ndarray:
        """Other tracks repeat the hardware's tasks. A collective is taken once, from its own track if there is one."""
        hardware = [pid for pid, name in self._tracks.items() if _HARDWARE.search(name) or pid in self._gpus]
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
