"""Three ways to make a capture: in this process, through a server's routes, or under msprof."""

import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from npu_tts.errors import NpuTtsError, SynthesisError
from npu_tts.platform import child
from npu_tts.profiler.facts import Timed
from npu_tts.profiler.readers.layout import is_parsed

Speak = Callable[[], Iterable[float]]  # makes one request, and yields the seconds of audio in each packet
UNPROFILED_RUNS = 3
_ANALYSE = "import sys; from torch_npu.profiler.profiler import analyse; analyse(sys.argv[1])"


def time_request(speak: Speak) -> Timed:
    started, first, audio = time.perf_counter(), None, 0.0
    for seconds in speak():
        if seconds and first is None:
            first = time.perf_counter() - started
        audio += seconds
    if first is None:
        raise SynthesisError("The request gave no audio, so there is nothing to profile.")
    return Timed(time.perf_counter() - started, first, audio)


def time_without_profiler(speak: Speak, warmup: int) -> Timed:
    """The median of a few requests with no profiler, after `warmup` requests that do not count."""
    runs = [time_request(speak) for _ in range(warmup + UNPROFILED_RUNS)][warmup:]
    return sorted(runs, key=lambda run: run.rtf)[len(runs) // 2]


def parse(capture: Path) -> None:
    """Parses a raw capture. torch_npu does not do so in a daemon process, such as a server's worker."""
    if not is_parsed(capture):
        child.run([sys.executable, "-c", _ANALYSE, capture], stdout=sys.stderr, stderr=None)
    if not is_parsed(capture):
        raise NpuTtsError(
            f"The recording is in {capture}, but could not be parsed here. On a host with CANN, run "
            f"torch_npu.profiler.profiler.analyse({str(capture)!r}), then `npu-tts profile report`."
        )
