"""Estimates the memory that a stage needs on a card, in GiB."""

import math
from dataclasses import dataclass

from npu_tts.config.findings import LARGEST_SHARE
from npu_tts.config.models import Model
from npu_tts.platform.hardware import Hardware

GIB = 2**30
# These are allowances, not measurements. They cover the runtime's context, operator workspaces and the graphs' pool.
_WORKSPACE = 2.0
_PER_FRAME_IN_FLIGHT = 6 / 1024  # on our pipeline: a step's frames, and their audio
_STOCK_WORKSPACE = 3.0
# vLLM does not plan a stock vocoder's memory. Its warm-up alone reserved 5.7 GiB on a GPU (vllm-omni issue 4855).
_STOCK_VOCODER_WORKSPACE = 6.0


@dataclass(frozen=True)
class MemoryNeed:
    weights: float
    cache: float
    workspace: float

    @property
    def total(self) -> float:
        return self.weights + self.cache + self.workspace

    def __str__(self) -> str:
        parts = (self.weights, "weights"), (self.cache, "KV cache"), (self.workspace, "graphs and workspace")
        return f"{self.total:.1f} GiB: " + ", ".join(f"{max(gib, 0.1):.1f} for {name}" for gib, name in parts if gib)

    def share(self, hardware: Hardware) -> float:
        return math.ceil(100 * self.total / hardware.total_gib) / 100


def _language_model(model: Model, dtype: str, positions: int) -> tuple[float, float]:
    width = 4 if dtype == "float32" else 2
    return model.parameters * width / GIB, positions * model.kv_values * width / GIB


def _vocoder(model: Model) -> float:
    return model.vocoder_parameters * 4 / GIB


def ours(model: Model, dtype: str, slots: int, length: int, chunk: int) -> list[MemoryNeed]:
    weights, cache = _language_model(model, dtype, slots * length)
    return [MemoryNeed(weights + _vocoder(model), cache, _WORKSPACE + slots * chunk * _PER_FRAME_IN_FLIGHT)]


def stock(model: Model, dtype: str, slots: int, length: int) -> list[MemoryNeed]:
    weights, cache = _language_model(model, dtype, slots * length)
    if len(model.kind.architectures) == 1:
        return [MemoryNeed(weights + _vocoder(model), cache, _STOCK_VOCODER_WORKSPACE)]
    return [MemoryNeed(weights, cache, _STOCK_WORKSPACE), MemoryNeed(_vocoder(model), 0, _STOCK_VOCODER_WORKSPACE)]


def room(hardware: Hardware, device: int) -> float:
    """The share of a device that we may plan for: the free memory, minus a tenth of the card as headroom."""
    return hardware.free(device) / hardware.total_gib - (1 - LARGEST_SHARE) + 1e-9
