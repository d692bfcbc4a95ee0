"""Adds estimated device time to the steps, modules, lines and findings that caused it."""

import functools
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from npu_tts.costmodel.ranges import Range
from npu_tts.dryrun import keyed_counts
from npu_tts.dryrun.keyed_counts import MODULE, OWN_TIME, STEP, TIME, Key

Accounts = tuple[Key, ...]  # the outermost is first


class _Thread(threading.local):
    open: Accounts = ()


thread = _Thread()


@contextmanager
def opened(*key: object) -> Iterator[None]:
    thread.open += (key,)
    try:
        yield
    finally:  # a generator's step may end while a later one is open
        last = len(thread.open) - 1 - thread.open[::-1].index(key) if key in thread.open else len(thread.open)
        thread.open = thread.open[:last] + thread.open[last + 1 :]


@functools.lru_cache(1 << 14)
def _rows(accounts: Accounts) -> list[memoryview]:
    innermost = {key[0]: key for key in accounts if key[0] in (STEP, MODULE)}
    keys = [*((TIME, *key) for key in dict.fromkeys(accounts)), *((OWN_TIME, *key) for key in innermost.values())]
    return [keyed_counts.row(*key) for key in keys]


os.register_at_fork(after_in_child=_rows.cache_clear)


def nanoseconds(time: Range) -> tuple[int, int, int]:
    return round(1000 * time.low), round(1000 * time.mid), round(1000 * time.high)


def charge(accounts: Iterable[Key], kernels: int, time: tuple[int, int, int]) -> None:
    """`time` is in nanoseconds."""
    low, mid, high = time
    for row in _rows(tuple(accounts)):
        row[0] += kernels
        row[1] += low
        row[2] += mid
        row[3] += high
