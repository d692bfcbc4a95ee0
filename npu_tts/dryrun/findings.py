"""Records findings inside the command, and ranks them outside it."""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from npu_tts.dryrun import ledger, places
from npu_tts.dryrun.kinds import KINDS, ONE_OFF
from npu_tts.dryrun.places import Place

TABLE = "finding"
OWN_TRANSFER = "own transfer"  # a key that says the program imports transfer_to_npu by itself

_LOOP_REPEATS = 2  # a call that comes twice may be a warm-up and the real thing
_MAX_PATHS = 1 << 16


class Progress:
    """How many replays, and operators other than copies and fills, have run. A model's loop has some in every turn."""

    work = 0


class _Thread(threading.local):
    muted = False


_thread = _Thread()
_work_at: dict[int, int] = {}  # at the last visit of each chain of calls
os.register_at_fork(after_in_child=_work_at.clear)


def note(
    kind: str, detail: str, fix: str | None = None, place: Place | None = None, idle: bool = False, ahead: bool = False
) -> None:
    """Record a finding, by default against the user's line that is running.

    It repeats if the same chain of calls led here before, with work since then; an `idle` one needs no work.
    One that looks `ahead` to a capture is reported only if it is in a loop.
    """
    if _thread.muted:
        return
    frames = list(places.stack())
    place = place or places.place_of((frame, frame.f_lineno) for frame in frames)
    counts = ledger.row(TABLE, kind, detail, fix, ahead, *place)
    counts[0] += 1
    path = hash((kind, detail, *((id(frame.f_code), frame.f_lasti) for frame in frames)))
    if path in _work_at and (idle or _work_at[path] != Progress.work) and not places.sets_up(frames):
        counts[1] += 1
    if len(_work_at) >= _MAX_PATHS:
        _work_at.clear()
    _work_at[path] = Progress.work


@contextmanager
def as_one(kind: str, detail: str, fix: str) -> Iterator[None]:
    """One finding for a block, in the place of the many that its parts would make."""
    note(kind, detail, fix)
    before, work, _thread.muted = _thread.muted, Progress.work, True
    try:
        yield
    finally:
        _thread.muted, Progress.work = before, work


def _finding(key: ledger.Key, count: int, in_loop: bool) -> dict[str, Any]:
    kind, detail, fix, ahead, file, line, via_file, via_line = key
    weight = 1 if ahead else KINDS[kind].weight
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


def ranked(entries: Iterable[tuple[ledger.Key, Sequence[int]]]) -> list[dict[str, Any]]:
    """Errors, then warnings by their cost, then the blocking calls that are in no loop."""
    counts, looping, own_transfer = Counter[ledger.Key](), set(), False
    for (table, *key), (count, repeats, *_) in entries:
        own_transfer |= table == OWN_TRANSFER
        if table == TABLE:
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
