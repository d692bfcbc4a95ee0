"""Records findings inside the command, and ranks them outside it."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from npu_tts.costmodel import constants
from npu_tts.costmodel.ranges import ZERO, Range, total
from npu_tts.dryrun import accounts, frames, keyed_counts
from npu_tts.dryrun.frames import Location
from npu_tts.dryrun.kinds import KINDS, ONE_OFF

_LOOP_REPEATS = 2  # a call that comes twice may be a warm-up and the real thing
_MAX_PATHS = 1 << 16


class Progress:
    """Counts replays, and operators other than copies and fills. Each turn of a model's loop adds to it."""

    operations = 0


class _Thread(threading.local):
    muted = False
    inside: tuple[str, str] | None = None  # a function of torch that is running, and the fix for its waits

    def __init__(self) -> None:
        self.against_graphs: set[keyed_counts.Key] = set()  # in the outermost step or module that is running


_thread = _Thread()
# The dispatch mode sets it. It makes a finding pay for some classes of the running operator's kernels.
blame: Callable[[keyed_counts.Key, Collection[str] | None], None] = lambda key, kinds: None  # noqa: E731
_work_at: dict[int, int] = {}  # at the last visit of each chain of calls
os.register_at_fork(after_in_child=_work_at.clear)


def note(
    kind: str,
    detail: str,
    fix: str | None = None,
    location: Location | None = None,
    back_to_back: bool = False,
    only_in_loop: bool = False,
    eager: bool = False,
) -> None:
    """Record a finding, by default against the user's line that is running.

    A finding repeats if the same chain of calls has led here before, and operators have run since then. With
    `back_to_back` it repeats even if none has. With `only_in_loop` it is reported only if it repeats. `eager`
    says that the code works, but that it could not be captured.
    """
    if _thread.muted:
        return
    if _thread.inside and kind in ("blocking_call", "not_for_graphs", "cpu_fallback"):
        detail, fix = f"{detail}, in {_thread.inside[0]}", _thread.inside[1]
    stack = list(frames.stack())
    location = location or frames.location_of((frame, frame.f_lineno) for frame in stack)
    key = keyed_counts.FINDING, kind, detail, fix, only_in_loop, eager, *location
    counts = keyed_counts.row(*key)
    counts[0] += 1
    blame(key, KINDS[kind].kernels)
    if eager and accounts.thread.open:
        _thread.against_graphs.add(key)
    path = hash((kind, detail, *((id(frame.f_code), frame.f_lasti) for frame in stack)))
    if path in _work_at and (back_to_back or _work_at[path] != Progress.operations) and not frames.sets_up(stack):
        counts[1] += 1
    if len(_work_at) >= _MAX_PATHS:
        _work_at.clear()
    _work_at[path] = Progress.operations


def outermost_ends(launches: int) -> None:
    """Whatever kept this step or module out of a graph pays for the launches that a graph would have saved."""
    while _thread.against_graphs:
        saved = accounts.nanoseconds(constants.EAGER_LAUNCH.times(launches))
        accounts.charge([_thread.against_graphs.pop()], 1, saved)


@contextmanager
def muted() -> Iterator[None]:
    before, work, _thread.muted = _thread.muted, Progress.operations, True
    try:
        yield
    finally:
        _thread.muted, Progress.operations = before, work


@contextmanager
def inside(function: str, fix: str) -> Iterator[None]:
    """A wait in this block is part of `function`, so the user cannot remove it without replacing that."""
    before, _thread.inside = _thread.inside, (function, fix)
    try:
        yield
    finally:
        _thread.inside = before


@contextmanager
def as_one(kind: str, detail: str, fix: str) -> Iterator[None]:
    """Records one finding for a block, and none for the calls inside it."""
    note(kind, detail, fix)
    with muted():
        yield


def _finding(key: keyed_counts.Key, count: int, in_loop: bool, charged: Range) -> dict[str, Any]:
    kind, detail, fix, _, eager, file, line, via_file, via_line = key
    weight = 1 if eager else KINDS[kind].weight
    one_off = kind == "blocking_call" and not in_loop
    least = constants.EAGER_LAUNCH if eager else KINDS[kind].host_time
    time = total([least.times(count), charged]) if weight and not one_off else ZERO
    return {
        "kind": kind,
        "severity": "note" if one_off else "error" if weight is None else "warning",
        "cost": 0 if one_off else count * (weight or 0),
        "time_us": time.as_json(),
        "file": file,
        "line": line,
        "via": via_file and {"file": via_file, "line": via_line},
        "count": count,
        "in_loop": in_loop,
        "detail": detail,
        "fix": ONE_OFF if one_off else fix or KINDS[kind].fix,
    }


def ranked(
    entries: Iterable[tuple[keyed_counts.Key, Sequence[int]]], times: Mapping[keyed_counts.Key, Range]
) -> list[dict[str, Any]]:
    """Errors, then warnings by their estimated time, then the blocking calls that are in no loop."""
    counts, looping, own_transfer = Counter[keyed_counts.Key](), set(), False
    for (table, *key), (count, repeats, *_) in entries:
        own_transfer |= table == keyed_counts.OWN_TRANSFER
        if table == keyed_counts.FINDING:
            counts[tuple(key)] += count
            if repeats >= _LOOP_REPEATS:
                looping.add(tuple(key))
    found = [
        _finding(key, count, key in looping, times.get((keyed_counts.TIME, keyed_counts.FINDING, *key), ZERO))
        for key, count in counts.items()
        if (key in looping or not key[3]) and not (own_transfer and key[0] == "needs_transfer")
    ]
    order = list(KINDS)
    return sorted(
        found, key=lambda f: (f["severity"] != "error", -f["time_us"]["mid"], order.index(f["kind"]), -f["count"])
    )
