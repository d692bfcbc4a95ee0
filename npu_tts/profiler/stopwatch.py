"""Stage times of one request with no profiler."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from npu_tts.profiler.ranges import STAGE_PREFIX, watching


@contextmanager
def print_timings(device: Any) -> Iterator[None]:
    """Print the stage table of the block to stderr."""
    import sys

    own: Counter[str] = Counter()
    path: list[str] = []

    @contextmanager
    def clock(name: str) -> Iterator[None]:
        started = time.perf_counter_ns()
        path.append(name)
        yield
        took = time.perf_counter_ns() - started
        own[path.pop()] += took
        if path:
            own[path[-1]] -= took

    with watching(clock):
        yield
    for name, took in own.items():
        if name.startswith(STAGE_PREFIX):
            sys.stderr.write(f"{name.removeprefix(STAGE_PREFIX):<20}{took / 1e6:10.2f} ms\n")
