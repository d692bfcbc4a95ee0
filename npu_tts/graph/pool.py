"""Manages the memory and the number of a device's graphs, on Ascend and on CUDA."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch

from npu_tts.errors import NpuTtsError
from npu_tts.graph import static_kernels
from npu_tts.ops.policy import GRAPHS, FastPathPolicy, graph_path
from npu_tts.platform.chips import family_of

T = TypeVar("T")

_GRAPH_CLASSES = {"npu": "NPUGraph", "cuda": "CUDAGraph"}
_MAX_CUDA_GRAPHS = 256


@dataclass(frozen=True)
class Grant:
    name: str
    graphs: int
    reason: str  # why the function runs eagerly; empty if it does not


class GraphPool:
    """Graphs that share one memory pool. Replay them one at a time, on one stream.

    `limit` bounds their number. It defaults to what the chip can hold; 0 keeps everything eager. With
    `stage_graphs`, a function gets a graph for each of its stages, so that a profiler can tell them apart. The
    `policy` may keep a function eager, or lower the limit.
    """

    def __init__(
        self,
        device: torch.device | str,
        limit: int | None = None,
        stage_graphs: bool = False,
        policy: FastPathPolicy | None = None,
    ) -> None:
        self.device, self.stage_graphs, self.policy = torch.device(device), stage_graphs, policy or FastPathPolicy()
        self.seconds = {"capture": 0.0, "warm_up": 0.0}  # the host's time in each phase so far
        self.grants: list[Grant] = []
        self._api: Any = torch.get_device_module(self.device)
        self._memory: object = None
        if self.device.type not in _GRAPH_CLASSES:
            limit = 0
        elif limit is None:
            on_ascend = self.device.type == "npu"
            limit = family_of(self._api.get_device_name(self.device)).max_graphs if on_ascend else _MAX_CUDA_GRAPHS
        found = 0 if GRAPHS in self.policy.barred else self.policy.graph_limit
        self._wanted, self.limit = limit > 0, limit if found is None else min(limit, found)

    def grant(self, name: str, graphs: int) -> bool:
        """Reserve all the graphs of one function, or none. The outcome is noted in `grants`."""
        left = self.limit - sum(grant.graphs for grant in self.grants)
        if self.device.type not in _GRAPH_CLASSES:
            reason = f"no graphs on {self.device.type}"
        elif not self._wanted:
            reason = "graphs are switched off"
        elif not (reason := self.policy.against_graphs(name) or "") and graphs > left:
            reason = f"needs {graphs} of the {self.limit} graphs allowed, {left} are left"
            self.policy.fallbacks.append(f"{graph_path(name)} {reason}")
        self.grants.append(Grant(name, 0 if reason else graphs, reason))
        return not reason

    def capture(self, run: Callable[[], T], name: str = "") -> tuple[Any, T]:
        """Record `run`, which must have run once before. Returns the graph and the outputs that a replay fills."""
        joined = (compiled := self.policy.compiled) and compiled.super_kernels and compiled.function == name
        with self.capturing() as graph, static_kernels.super_kernel_scope() if joined else nullcontext():
            outputs = run()
        if joined:
            graph.super_kernel_optimize()
        return graph, outputs

    @contextmanager
    def capturing(self) -> Iterator[Any]:
        """Yields a graph, which records the block."""
        if self.device.type == "npu" and os.environ.get("TASK_QUEUE_ENABLE") == "2":
            raise NpuTtsError("torch-npu cannot capture graphs with TASK_QUEUE_ENABLE=2. Set it to 1, or unset it.")
        with self._api.device(self.device):
            self._memory = self._memory or self._api.graph_pool_handle()
            graph = getattr(self._api, _GRAPH_CLASSES[self.device.type])()
            # torch-npu 2.10 makes the generator's tensors for its first graph. If that happened in inference mode,
            # the program's own captures would then fail outside that mode.
            with torch.inference_mode(False):
                graph.register_generator_state(self._api.default_generators[self._api.current_device()])
            # Thread-local mode lets a server's other threads go on using the runtime meanwhile.
            with self._api.graph(graph, pool=self._memory, stream=self._stream, capture_error_mode="thread_local"):
                yield graph

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - started

    def phases(self, total: float) -> dict[str, float]:
        """Split a start-up's seconds by phase. All time outside warm-up and capture counts as loading."""
        return {"load": total - sum(self.seconds.values()), **self.seconds}

    @cached_property
    def _stream(self) -> Any:
        """Capture is refused on the default stream, and graphs share memory only if they share a stream."""
        return self._api.Stream(self.device)
