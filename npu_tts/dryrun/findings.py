"""Records findings inside the command, and ranks them outside it."""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from npu_tts.dryrun import frames, keyed_counts
from npu_tts.dryrun.frames import Location
from npu_tts.dryrun.kinds import KINDS, ONE_OFF

_LOOP_REPEATS = 2  # a call that comes twice may be a warm-up and the real thing
_MAX_PATHS = 1 << 16


class Progress:
    """Counts replays, and operators other than copies and fills. Each turn of a model's loop adds to it."""

    operations = 0


class _Thread(threading.local):
    muted = False


_thread = _Thread()
_work_at: dict[int, int] = {}  # at the last visit of each chain of calls
os.register_at_fork(after_in_child=_work_at.clear)


def note(
    kind: str,
    detail: str,
    fix: str | None = None,
    location: Location | None = None,
    back_to_back: bool = False,
    only_in_loop: bool = False,
) -> None:
    """Record a finding, by default against the user's line that is running.

    A finding repeats if the same chain of calls has led here before, and operators have run since then. With
    `back_to_back` it repeats even if none has. With `only_in_loop` it is reported only if it repeats.
    """
    if _thread.muted:
        return
    stack = list(frames.stack())
    location = location or frames.location_of((frame, frame.f_lineno) for frame in stack)
    counts = keyed_counts.row(keyed_counts.FINDING, kind, detail, fix, only_in_loop, *location)
    counts[0] += 1
    path = hash((kind, detail, *((id(frame.f_code), frame.f_lasti) for frame in stack)))
    if path in _work_at and (back_to_back or _work_at[path] != Progress.operations) and not frames.sets_up(stack):
        counts[1] += 1
    if len(_work_at) >= _MAX_PATHS:
        _work_at.clear()
    _work_at[path] = Progress.operations


@contextmanager
def as_one(kind: str, detail: str, fix: str) -> Iterator[None]:
    """Records one finding for a block, and none for the calls inside it."""
    note(kind, detail, fix)
    before, work, _thread.muted = _thread.muted, Progress.operations, True
    try:
        yield
    finally:
        _thread.muted, Progress.operations = before, work


def _finding(key: keyed_counts.Key, count: int, in_loop: bool) -> dict[str, Any]:
    kind, detail, fix, only_in_loop, file, line, via_file, via_line = key
    weight = 1 if only_in_loop else KINDS[kind].weight
    one_off = kind == "blocking_call" and not in_loop
    return {
        "kind": kind,
        "severity": "note" if one_off else "error" if weight is None else "warning",
        "cost": 0 if one_off else count * (weight or 0),
        "file": file,
        "line": line,
        "via": via_file and {"file": via_file, "line": via_line},
        "count": count,
        "in_loop": in_loop,
        "detail": detail,
        "fix": ONE_OFF if one_off else fix or KINDS[kind].fix,
    }


def ranked(entries: Iterable[tuple[keyed_counts.Key, Sequence[int]]]) -> list[dict[str, Any]]:
    """Errors, then warnings by their cost, then the blocking calls that are in no loop."""
    counts, looping, own_transfer = Counter[keyed_counts.Key](), set(), False
    for (table, *key), (count, repeats, *_) in entries:
        own_transfer |= table == keyed_counts.OWN_TRANSFER
        if table == keyed_counts.FINDING:
            counts[tuple(key)] += count
            if repeats >= _LOOP_REPEATS:
                looping.add(tuple(key))
    found = [
        _finding(key, count, key in looping)
        for key, count in counts.items()
        if (key in looping or not key[3]) and not (own_transfer and key[0] == "needs_transfer")
    ]
    order = list(KINDS)
    return sorted(found, key=lambda f: (f["severity"] != "error", -f["cost"], order.index(f["kind"]), -f["count"]))
