"""The graphs of one device: their shared memory, their number, and the only calls that differ by vendor."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch

from npu_tts.errors import NpuTtsError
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

    `limit` bounds their number. It defaults to what the chip can hold; 0 keeps everything eager.
    """

    def __init__(self, device: torch.device | str, limit: int | None = None) -> None:
        self.device = torch.device(device)
        self.grants: list[Grant] = []
        self._api: Any = torch.get_device_module(self.device)
        self._memory: object = None
        if self.device.type not in _GRAPH_CLASSES:
            limit = 0
        elif limit is None:
            on_ascend = self.device.type == "npu"
            limit = family_of(self._api.get_device_name(self.device)).max_graphs if on_ascend else _MAX_CUDA_GRAPHS
        self.limit = limit

    def grant(self, name: str, graphs: int) -> bool:
        """Reserve all the graphs of one function, or none. The outcome is noted in `grants`."""
        left = self.limit - sum(grant.graphs for grant in self.grants)
        if self.device.type not in _GRAPH_CLASSES:
            reason = f"no graphs on {self.device.type}"
        elif not self.limit:
            reason = "graphs are switched off"
        else:
            reason = "" if graphs <= left else f"needs {graphs} of the {self.limit} graphs allowed, {left} are left"
        self.grants.append(Grant(name, 0 if reason else graphs, reason))
        return not reason

    def capture(self, run: Callable[[], T]) -> tuple[Any, T]:
        """Record `run`, which must have run once before. Returns the graph and the outputs that a replay fills."""
        if self.device.type == "npu" and os.environ.get("TASK_QUEUE_ENABLE") == "2":
            raise NpuTtsError("torch-npu cannot capture graphs with TASK_QUEUE_ENABLE=2. Set it to 1, or unset it.")
        with self._api.device(self.device):
            self._memory = self._memory or self._api.graph_pool_handle()
            graph = getattr(self._api, _GRAPH_CLASSES[self.device.type])()
            # Thread-local mode lets a server's other threads go on using the runtime meanwhile.
            with self._api.graph(graph, pool=self._memory, stream=self._stream, capture_error_mode="thread_local"):
                outputs = run()
        return graph, outputs

    @cached_property
    def _stream(self) -> Any:
        """Capture is refused on the default stream, and graphs share memory only if they share a stream."""
        return self._api.Stream(self.device)
