"""Times work on the device, inside a graph, so that the host's launches do not count."""

import statistics
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from npu_tts.graph.pool import GraphPool
from npu_tts.platform.host import in_dry_run
from npu_tts.tracing.ranges import TIMING, stage

MARGIN = 0.05  # by which a challenger has to be faster, twice, so that noise does not decide
_L2_BYTES = 256 << 20  # more than any chip's L2 cache

Run = Callable[[], object]


class Timer:
    """All times are in microseconds. Under the dry run the device's events give the cost model's estimate."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._api: Any = torch.get_device_module(device)
        # An estimate has no noise, and each call costs the CPU its values.
        # These are the calls in one graph, its timed replays, and the comparisons that a challenger must win.
        self.calls, self._rounds, self.tries = (1, 1, 1) if in_dry_run() else (20, 7, 2)

    @stage(TIMING)
    def replays(self, replay: Run, cold: bool = False) -> float:
        """The median. With `cold`, each replay starts with an empty L2 cache, and otherwise with what the last left."""
        replay()
        pairs = [[self._api.Event(enable_timing=True) for _ in range(2)] for _ in range(self._rounds)]
        for start, end in pairs:
            if cold and not in_dry_run():
                self._filler.zero_()
            start.record()
            replay()
            end.record()
        self._api.synchronize(self._device)
        return 1000 * statistics.median(start.elapsed_time(end) for start, end in pairs)

    def time(self, work: Run, cold: bool = False) -> float:
        """`work` must have run before. The cost of a replay itself is left out."""
        return max(1e-3, self._in_a_graph(work, cold) - self._replay_alone)

    def beats(self, challenger: Run, holder: Run, cold: bool = False) -> bool:
        return all(self.time(challenger, cold) < (1 - MARGIN) * self.time(holder, cold) for _ in range(self.tries))

    def _in_a_graph(self, work: Run, cold: bool) -> float:
        graph, _ = GraphPool(self._device).capture(work)
        return self.replays(graph.replay, cold)

    @cached_property
    def _replay_alone(self) -> float:
        """A graph cannot be empty, so this is twice a graph of one tiny kernel, less a graph of two."""
        one = torch.zeros(1, device=self._device).neg_()
        return 2 * self._in_a_graph(one.neg_, False) - self._in_a_graph(lambda: one.neg_().neg_(), False)

    @cached_property
    def _filler(self) -> Tensor:
        return torch.empty(_L2_BYTES, dtype=torch.uint8, device=self._device)
