"""Times the stages of one request without a profiler, by the host's clock and, on a card, by device events."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from npu_tts.platform.host import in_dry_run
from npu_tts.profiler.attribution import Attribution, stage_rows, with_shares
from npu_tts.profiler.capture import SPAN, Capture, Rows
from npu_tts.profiler.facts import facts_of
from npu_tts.profiler.report import DRY_RUN
from npu_tts.profiler.tables import Table, print_tables, stage_table
from npu_tts.tracing import ranges


class _StreamClock:
    """Measures the time between stage boundaries on the device's stream. That includes any wait for the host."""

    def __init__(self, api: Any) -> None:
        self._api = api
        self._pending: list[tuple[Any, str | None]] = []  # each event, and the stage that follows it
        self._spare: list[Any] = []  # events are reused, because a device has only a few
        self.spent: Counter[str | None] = Counter()

    def mark(self, following: str | None) -> None:
        event = self._spare.pop() if self._spare else self._api.Event(enable_timing=True)
        event.record()
        self._pending.append((event, following))

    def collect(self) -> None:
        """Called after a step, when the host has waited for the device anyway."""
        self._pending[-1][0].synchronize()
        for (earlier, name), (later, _) in zip(self._pending, self._pending[1:], strict=False):
            self.spent[name] += round(earlier.elapsed_time(later) * 1e6)
            self._spare.append(earlier)
        del self._pending[:-1]


class Stopwatch:
    """A listener for `ranges.watching`. `api` is the torch module whose events are used, such as `torch.npu`."""

    def __init__(self, api: Any = None) -> None:
        self._capture, self._spans = Capture(), Rows(SPAN)
        self._stream = api and _StreamClock(api)
        self._path: list[str | None] = [None]

    @contextmanager
    def __call__(self, label: str) -> Iterator[None]:
        is_stage, started = label.startswith(ranges.STAGE_PREFIX), time.perf_counter_ns()
        self._path.append(label.removeprefix(ranges.STAGE_PREFIX) if is_stage else self._path[-1])
        if self._stream:
            self._stream.mark(self._path[-1])
        try:
            yield
        finally:
            self._path.pop()
            self._spans.add((started, time.perf_counter_ns(), self._capture.names[label], 0))
        if self._stream:
            self._stream.mark(self._path[-1])
            if not is_stage:
                self._stream.collect()

    def table(self) -> Table:
        capture = self._capture
        capture.ranges = self._spans.done()
        frames, attribution = sum(step.frames for _, step in facts_of(capture).steps), Attribution.of(capture)
        rows, note = stage_rows(capture, attribution, frames), DRY_RUN * in_dry_run()
        if self._stream and not in_dry_run() and (whole := self._stream.spent.total()):
            spent = (self._stream.spent[name] for name in (*attribution.stages, None))
            rows = [
                with_shares(row | {"wall_ns": ns, "device_ns": ns}, whole, frames)
                for row, ns in zip(rows, spent, strict=True)
            ]
            note = "Device time is between events on the stream, so it includes waiting for the host."
        return stage_table(dict(zip(attribution.stages, rows, strict=False)), rows[-1], note)


@contextmanager
def print_timings(device: Any) -> Iterator[None]:
    """Print the block's stage table to stderr. `device` is the torch.device that it runs on."""
    import torch

    api: Any = None if device.type == "cpu" else torch.get_device_module(device)
    with ranges.watching(stopwatch := Stopwatch(api)), ranges.request():
        yield
    print_tables([stopwatch.table()], stderr=True)
