"""Links each device task to the moment at which the host launched it, for traces and for databases.

A kernel belongs to the stage that launched it. It may run a tenth of a second later, when the host is in another stage.
"""

import re
from dataclasses import dataclass, field
from enum import IntEnum, auto

import numpy as np

from npu_tts.profiler.capture import NONE, SPAN, Names, blank, columns
from npu_tts.profiler.intervals import containing, joint_key, lookup, take

POINT = columns("id", "thread", "time")  # a moment on the host that something else refers to by its id
_TORCH_OPERATOR = re.compile(
    r"(aten|prims?|npu|npu_define|atb|c10d\w*|_c10d\w*|autograd|torch|vllm|_C\w*|Event|profiler|quantized|mkldnn)::"
    r"|torch\.distributed\.|acl(nn|op|_)|Hccl[A-Z]|\w+Backward\d*$|(format_)?contiguous(_[hd]_\w+|V\d)$"
    r"|(empty_tensor|(record|wait|destroy|reset)_event|detach_?|PythonDispatchMode|PythonSubclass)$"
)
_CONTROL = re.compile(
    r"(MEM(CPY|SET|_)|EVENT_|NOTIFY_|PROFIL(ING|ER)_|MODEL_|PLACE_HOLDER|TASK_TIMEOUT|STREAM_|LABEL_|CAPTURE_"
    r"|[SR]DMA|PCIE_DMA|UB_?DMA|WRITE_VALUE|CMO|NOP$|MAINTENANCE|MSTX|FLIP|Write Value|Notify |Reduce_Inline|Memcpy$)"
)
_NEAR = 500  # nanoseconds by which a rounded start may miss its task's


class Call(IntEnum):
    """The kinds of runtime call."""

    LAUNCH = auto()
    REPLAY = auto()
    SYNC = auto()
    OTHER = auto()


def call_of(name: str) -> Call:
    name = name.rpartition("@")[2]
    if re.match(r"aclmdl(RI)?Execute|(cuda|cu|hip)GraphLaunch", name):
        return Call.REPLAY
    if re.match(r"aclrtSynchronize|(cuda|hip)\w*Synchronize|(aclrt|cuda|hip)Memcpy(2d)?$", name):
        return Call.SYNC
    return Call.LAUNCH if re.match(r"launch$|(cuda|cu|hip)\w*Launch", name) else Call.OTHER


def is_operator(name: str) -> bool:
    """torch_npu files operators and a user's ranges under one category, so only their names tell them apart."""
    return bool(_TORCH_OPERATOR.match(name))


def is_control(name: str, task_type: str) -> bool:
    """Whether a task is a copy, an event or the like. Those share the hardware's track with kernels."""
    return name == task_type or bool(_CONTROL.match(name) or _CONTROL.match(task_type))


@dataclass
class Timeline:
    tasks: np.ndarray  # KERNEL rows, with `thread` and `launched` where torch itself names the launching operator
    is_kernel: np.ndarray  # for each task; the rest are copies and control tasks
    connections: np.ndarray  # for each task, the id of a runtime call
    calls: np.ndarray  # POINT rows, by those ids
    replay_calls: np.ndarray  # the ids of the calls that replay a graph
    ranges: np.ndarray
    syncs: np.ndarray | None
    marks: np.ndarray  # mstx ranges, which may have gone through the task queue
    enqueues: np.ndarray  # POINT rows
    dequeues: np.ndarray  # with the enqueue's id for a name
    operators: np.ndarray = field(default_factory=lambda: blank(0, SPAN))
    flows: tuple[np.ndarray, np.ndarray] | None = None  # for each task, the thread and time of its runtime call
    replays: int = 0

    def link(self, names: Names) -> None:
        """Fill in each task's `thread`, `launched` and `replay`, and add the marks to the ranges."""
        tasks = self.tasks
        call = lookup(self.calls["id"], self.connections)
        threads, times = take(self.calls["thread"], call), take(self.calls["time"], call)
        if self.flows:
            threads, times = (np.where(call == NONE, *pair) for pair in zip(self.flows, (threads, times), strict=True))
        threads, times = self._before_queue(threads, times)
        # A graph's kernel keeps the id of the call that was captured, so that id does not identify its replay.
        direct = (tasks["launched"] == NONE) & ((tasks["graph"] == NONE) | ~self.is_kernel)
        tasks["thread"][direct], tasks["launched"][direct] = threads[direct], times[direct]

        tasks["replay"] = lookup(self.replay_calls, self.connections)  # on CUDA, kernels do name their replay
        self.replays = max(len(self.replay_calls), self._link_replays(names))
        marks = self.marks.copy()
        marks["end"] = self._before_queue(marks["thread"], marks["end"])[1]
        marks["thread"], marks["start"] = self._before_queue(marks["thread"], marks["start"])
        self.ranges = np.concatenate([self.ranges, marks[marks["end"] >= marks["start"]]])

    def _before_queue(self, threads: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """torch_npu calls the runtime from its task queue's thread. This gives the moment that queued the call."""
        queued = lookup(self.enqueues["id"], take(self.dequeues["name"], containing(self.dequeues, threads, times)))
        return (
            np.where(queued == NONE, threads, take(self.enqueues["thread"], queued)),
            np.where(queued == NONE, times, take(self.enqueues["time"], queued)),
        )

    def _link_replays(self, names: Names) -> int:
        """An ACL replay lasts from MODEL_EXECUTE to the end of its MODEL_WAIT_COMPLETE, and owns its graph's tasks."""
        tasks = self.tasks
        begins, waits = (
            np.flatnonzero(names.where(tasks["name"], name.__eq__)) for name in ("MODEL_EXECUTE", "MODEL_WAIT_COMPLETE")
        )
        ends = take(tasks["end"][waits], lookup(self.connections[waits], self.connections[begins]))
        members = np.flatnonzero(self.is_kernel & (tasks["graph"] != NONE))
        windows = blank(len(begins), SPAN)
        windows["start"], windows["end"] = tasks["start"][begins], np.where(ends == NONE, 1 << 62, ends)
        windows["thread"] = joint_key(tasks["device"][begins], tasks["graph"][begins])
        devices, starts = tasks["device"][members], tasks["start"][members]
        found = containing(windows, joint_key(devices, tasks["graph"][members]), starts)
        # A replay that names no graph takes the kernels of any.
        found = np.where(
            found == NONE, containing(windows, joint_key(devices, np.full_like(starts, NONE)), starts), found
        )
        members, found = members[found != NONE], found[found != NONE]
        for column in ("thread", "launched"):
            tasks[column][members] = tasks[column][begins[found]]
        tasks["replay"][members] = len(self.replay_calls) + found
        return len(begins)

    def annotate(self, kernels: np.ndarray) -> np.ndarray:
        """Fill in the columns that a table lacks, from its rows' tasks. Returns each row's task, or NONE."""
        tasks = self.tasks
        found = np.full(len(kernels), NONE)
        for key in (("start", "name", "stream"), ("start", "name")):  # a table may number its streams otherwise
            if len(rest := np.flatnonzero(found == NONE)):
                known = joint_key(*(tasks[column] for column in key))
                found[rest] = lookup(known, joint_key(*(kernels[column][rest] for column in key)))
        free = self.is_kernel.copy()
        free[found[found != NONE]] = False
        rest, others = np.flatnonzero(found == NONE), np.flatnonzero(free)
        if len(rest) and len(others):
            others = others[np.argsort(tasks["start"][others], kind="stable")]
            starts, wanted = tasks["start"][others], kernels["start"][rest]
            nearest = np.searchsorted(starts[:-1] + np.diff(starts) // 2, wanted)
            found[rest] = np.where(abs(starts[nearest] - wanted) <= _NEAR, others[nearest], NONE)
        for column in ("thread", "launched", "replay"):
            kernels[column] = take(tasks[column], found)
        # Level0 tables have none of these, and a Triton kernel's row lacks its graph.
        for column, missing in (("core", 0), ("stream", NONE), ("graph", NONE)):
            wanting = (kernels[column] == missing) & (found != NONE)
            kernels[column][wanting] = tasks[column][found[wanting]]
        return found
