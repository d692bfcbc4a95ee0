"""The device's clock: each kernel moves it by the cost model's estimate, at once or at each replay of its graph."""

import functools
import importlib
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from npu_tts.costmodel import constants, timing
from npu_tts.costmodel.ranges import Range, total
from npu_tts.costmodel.work import Work
from npu_tts.dryrun import accounts, faults, launch_log, runtime
from npu_tts.dryrun.accounts import Accounts
from npu_tts.dryrun.hooks import after_call, before_call
from npu_tts.dryrun.keyed_counts import Key
from npu_tts.dryrun.launch_log import Launch
from npu_tts.platform import host

Nanoseconds = tuple[int, int, int]  # the three ends of a range
_SLOWER = 10  # under the fault `slow`
_SLOW = [fault for fault in faults.switched_on() if fault.kind == "slow"]


class Listener(Protocol):
    def launched(self, host_ns: int, time: Nanoseconds) -> None: ...

    def waited(self, host_ns: int) -> None: ...

    def excuse(self, since_ns: int) -> None:
        """The host's time since then went into this clock, and a card would not need it."""


class _Kernel(NamedTuple):
    work: Work
    weight: int
    factor: float
    accounts: Accounts

    def time(self, cache: timing.L2Cache) -> Range:
        return _kernel_time(self.work, cache.read(self.work, self.weight)).times(self.factor)


@functools.lru_cache(1 << 15)
def _kernel_time(work: Work, hits: timing.Hits) -> Range:
    return timing.kernel_time(work, runtime.chip, hits)


class Tape:
    """The kernels of a graph. If it is replayed twice in a row, the second replay finds weights in the L2 cache."""

    def __init__(self) -> None:
        self.kernels: list[_Kernel] = []
        self.outer = len(accounts.thread.open)  # these were open around the capture, and get none of its time
        self.factor = _Device.static_factor

    @functools.cached_property
    def passes(self) -> list[list[tuple[Accounts, int, Nanoseconds]]]:
        """A first replay and a later one, each as the kernels and the time of every set of accounts."""
        cache, passes = timing.L2Cache(runtime.chip), []
        for _ in range(2):
            times, before = defaultdict[Accounts, list[Range]](list), None
            for kernel in self.kernels:
                times[kernel.accounts] += kernel.time(cache).times(self.factor), timing.gap(before, kernel.work)
                before = kernel.work
            passes.append([(key, len(each) // 2, accounts.nanoseconds(total(each))) for key, each in times.items()])
        return passes


class _Thread(threading.local):
    tape: Tape | None = None  # of the graph that is being captured

    def __init__(self) -> None:
        self.slow, self.on_ai_cpu = False, False  # these hold for the operator that is running
        self.blamed: dict[Key, Collection[str] | None] = {}  # findings, and the classes of kernels that they pay for


class _Device:
    now_ns = 0  # the middle estimate of all that this process has run
    cache = timing.L2Cache(runtime.chip)
    last_tape: Tape | None = None
    static_factor = 1.0  # for the graphs that are captured once static kernels have been selected


operator = _Thread()
listeners: list[Listener] = []
line: Callable[[], Accounts] = tuple  # gives the account of the user's line. The dispatch mode sets it


def _is_slow(work: Work) -> bool:
    layout = work.kind == "matmul" and (faults.NZ if work.tiled else faults.ND)
    return operator.slow or any(fault.place == layout for fault in _SLOW)


def _advance(host_ns: int, time: Nanoseconds) -> None:
    _Device.now_ns += time[1]
    runtime.library.standin_add_time(*time)
    for listener in listeners:
        listener.launched(host_ns, time)


def _run(launch: Launch, here: Accounts) -> None:
    kernels, tape = [], operator.tape
    for work in launch.kernels:
        work = Work("ai_cpu", work.nbytes) if operator.on_ai_cpu and work is launch.kernels[-1] else work
        blamed = (key for key, kinds in operator.blamed.items() if kinds is None or work.kind in kinds)
        payers = *accounts.thread.open[tape.outer if tape else 0 :], *here, *blamed
        kernels.append(_Kernel(work, launch.weight, _SLOWER if _is_slow(work) else 1, payers))
    if tape:
        tape.kernels += kernels
        return
    times = [accounts.nanoseconds(kernel.time(_Device.cache)) for kernel in kernels]
    for kernel, time in zip(kernels, times, strict=True):
        accounts.charge(kernel.accounts, 1, time)
    _advance(launch.host_ns, _sum(times))


def _sum(times: Sequence[Nanoseconds]) -> Nanoseconds:
    return sum(time[0] for time in times), sum(time[1] for time in times), sum(time[2] for time in times)


def settle(*more: Work, tape: Tape | None = None, weight: int = 0) -> None:
    """Gives a time to all that this thread has logged, then to one launch of `more` kernels or to a replay."""
    if runtime.this_thread.logged.value or more or tape:
        started, here = runtime.library.standin_host_ns(), line()
        for launch in (*launch_log.take(), *[Launch(more, weight, started)] * bool(more)):
            if launch.kernels:
                _run(launch, here)
            else:
                for listener in listeners:
                    listener.waited(launch.host_ns)
        if tape:
            _replay(tape, started)
        for listener in listeners:
            listener.excuse(started)
    if operator.slow or operator.on_ai_cpu or operator.blamed:
        operator.__init__()  # type: ignore[misc]


def launch(kind: str, work: Work, args: Sequence[Any] = ()) -> None:
    """Counts and times a kernel that does not go through torch-npu. Its weight, if it has one, is among `args`."""
    runtime.count_launch(kind)
    weights = (arg.data_ptr() for arg in args if work.weight and getattr(arg, "nbytes", 0) == work.weight)
    settle(work, weight=next(weights, 0))


def _replay(tape: Tape, host_ns: int) -> None:
    factor = _SLOWER if any(fault.hits(faults.REPLAY, len(tape.kernels)) for fault in _SLOW) else 1
    times = []
    for inner, kernels, (low, mid, high) in tape.passes[tape is _Device.last_tape]:
        times.append((factor * low, factor * mid, factor * high))
        accounts.charge((*accounts.thread.open, *inner), kernels, times[-1])
    if tape is not _Device.last_tape:
        _Device.cache, _Device.last_tape = timing.L2Cache(runtime.chip), tape
    _advance(host_ns, _sum(times))


def _capture_begins(_: None, graph: Any, *args: Any) -> None:
    settle()
    graph.dry_run_tape = operator.tape = Tape()


def _capture_ends(*args: Any) -> None:
    settle()
    operator.tape = None


def _record(_: None, event: Any, *args: Any) -> None:
    settle()
    event.dry_run_ns = _Device.now_ns


def _factor(place: str, usual: float) -> float:
    return _SLOWER if any(fault.place == place for fault in _SLOW) else usual


def _attach_static_kernels(npu: Any) -> None:
    """CANN would list each operator's shapes for its compiler. The stand-in leaves an empty list."""

    def selected(*args: Any) -> None:
        _Device.static_factor = _factor(faults.STATIC, constants.STATIC_FACTOR)

    def joined(_: None, graph: Any, *args: Any) -> None:
        graph.dry_run_tape.factor *= _factor(faults.SUPER, constants.SUPER_FACTOR)

    if hasattr(npu, "_aclnn_reselect_static_kernel_with_path"):
        bindings = importlib.import_module("torch_npu")._C
        after_call(
            bindings, "_aclop_start_dump", lambda _, to: Path(to, f"{os.getpid()}_opcompile").mkdir(exist_ok=True)
        )
        after_call(npu, "_aclnn_reselect_static_kernel_with_path", selected)
    if hasattr(npu.NPUGraph, "super_kernel_optimize"):
        after_call(npu.NPUGraph, "super_kernel_optimize", joined)


def attach(npu: Any) -> None:
    def elapsed_time(start: Any, end: Any, real: Any = npu.Event.elapsed_time) -> float:
        real(start, end)  # for its checks
        return (end.dry_run_ns - start.dry_run_ns) / 1e6

    def now() -> float:
        settle()
        return _Device.now_ns / 1e9

    host.clock = now
    runtime.library.standin_keep_log()
    after_call(npu.NPUGraph, "capture_begin", _capture_begins)
    before_call(npu.NPUGraph, "capture_end", _capture_ends)
    after_call(npu.NPUGraph, "replay", lambda _, graph: settle(tape=graph.dry_run_tape))
    after_call(npu.Event, "record", _record)
    npu.Event.elapsed_time = elapsed_time
    _attach_static_kernels(npu)
    for owner in (npu, npu.Stream, npu.Event):
        after_call(owner, "synchronize", lambda *args: settle())
