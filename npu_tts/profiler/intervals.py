"""Joins, unions and nesting over arrays of events, in n log n."""

from collections.abc import Iterator

import numpy as np

from npu_tts.profiler.capture import NONE, SPAN, Rows


def lookup(keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each of `wanted`, the index of the first equal key, or NONE. NONE equals nothing."""
    if not len(keys):
        return np.full(len(wanted), NONE)
    order = np.argsort(keys, kind="stable")
    asked, found = np.argsort(wanted), np.empty(len(wanted), np.int64)  # searching in order stays within the cache
    found[asked] = order[np.searchsorted(keys[order], wanted[asked]).clip(max=len(keys) - 1)]
    return np.where((keys[found] == wanted) & (wanted != NONE), found, NONE)


def take(column: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """`column[indices]`, where the index NONE gives NONE."""
    return np.where(indices == NONE, NONE, column[indices]) if len(column) else np.full(len(indices), NONE)


def joint_key(*parts: np.ndarray) -> np.ndarray:
    """A 64-bit hash of several columns, to join on."""
    key = np.zeros(len(parts[0]), np.uint64)
    for part in parts:
        key = (key ^ part.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        key ^= key >> np.uint64(29)
    return key.view(np.int64)


def groups(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct key with its indices, which stay in order."""
    order = np.argsort(keys, kind="stable")
    for indices in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else ():
        yield int(keys[indices[0]]), indices


def totals(keys: np.ndarray, values: np.ndarray | int, size: int) -> np.ndarray:
    """The exact sum of `values` for each key below `size`. The last of the `size + 1` sums is NONE's."""
    sums = np.zeros(size + 1, np.int64)
    np.add.at(sums, keys, values)
    return sums


def disjoint(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Intervals in order of start, each cut to the part that no earlier one covers. That may be nothing."""
    reach = np.maximum.accumulate(ends)
    return np.maximum(starts, np.concatenate([starts[:1], reach[:-1]])), reach


def union(starts: np.ndarray, ends: np.ndarray) -> int:
    order = np.argsort(starts, kind="stable")
    starts, ends = disjoint(starts[order], ends[order])
    return int((ends - starts).sum())


def covered_before(starts: np.ndarray, ends: np.ndarray, times: np.ndarray) -> np.ndarray:
    """How much of some `disjoint` intervals lies before each time."""
    if not len(starts):
        return np.zeros(len(times), np.int64)
    last = (np.searchsorted(starts, times, "right") - 1).clip(min=0)
    return np.cumsum(ends - starts)[last] - (ends[last] - times.clip(starts[last], ends[last]))


def innermost(spans: np.ndarray) -> np.ndarray:
    """Nested spans as spans that do not overlap within a thread, each named after the innermost one there."""
    flat = Rows(SPAN)
    for thread, indices in groups(spans["thread"]):
        own = spans[indices]
        own = own[np.lexsort((-own["end"], own["start"]))]
        stack: list[tuple[int, int]] = []  # the end and name of each open span
        now, last = 0, int(own["end"].max())
        for start, end, name, _ in (*own.tolist(), (last, last, 0, 0)):
            while stack and now < start:
                until = min(stack[-1][0], start)
                if now < until:
                    flat.add((now, until, stack[-1][1], thread))
                    now = until
                if stack[-1][0] <= start:
                    stack.pop()
            now = start
            stack.append((end, name))
    return flat.done()


def containing(spans: np.ndarray, threads: np.ndarray, times: np.ndarray) -> np.ndarray:
    """For each moment on a thread, the index of the span around it, or NONE. A thread's spans may not overlap."""
    found = np.full(len(times), NONE)
    by_thread = dict(groups(spans["thread"]))
    for thread, moments in groups(threads):
        if (own := by_thread.get(thread)) is not None:
            own = own[np.argsort(spans["start"][own], kind="stable")]
            last = np.searchsorted(spans["start"][own], times[moments], "right") - 1
            found[moments] = np.where((last >= 0) & (times[moments] < spans["end"][own[last]]), own[last], NONE)
    return found
