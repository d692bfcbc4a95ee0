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
_MOST_FRAMES_IN_FLIGHT = 512  # the vocoder takes a larger step in parts
_PER_SLOT = 6 / 1024  # the vocoder's state
# The KV cache is planned for this many of the longest requests, or else for a sentence with a clip in each slot.
_LONGEST_REQUESTS, _SENTENCE_SECONDS, _SENTENCE_POSITIONS = 16, 40, 512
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


def _width(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def _language_model(model: Model, dtype: str, positions: int) -> tuple[float, float]:
    return model.parameters * _width(dtype) / GIB, positions * model.kv_values * _width(dtype) / GIB


def _vocoder(model: Model) -> float:
    return model.vocoder_parameters * 4 / GIB


def planned_positions(model: Model, slots: int, length: int) -> int:
    sentence = max(_SENTENCE_POSITIONS, round(_SENTENCE_SECONDS * model.frame_rate))
    return min(slots * length, max(_LONGEST_REQUESTS * length, slots * sentence))


def ours(
    model: Model, dtype: str, slots: int, length: int, chunk: int, positions: int | None = None
) -> list[MemoryNeed]:
    weights, cache = _language_model(model, dtype, positions or planned_positions(model, slots, length))
    cache += (slots * model.slot_values + model.shared_values) * _width(dtype) / GIB
    in_flight = min(slots * chunk, _MOST_FRAMES_IN_FLIGHT) * _PER_FRAME_IN_FLIGHT
    return [MemoryNeed(weights + _vocoder(model), cache, _WORKSPACE + in_flight + slots * _PER_SLOT)]


def stock(model: Model, dtype: str, slots: int, length: int) -> list[MemoryNeed]:
    weights, cache = _language_model(model, dtype, slots * length)
    if len(model.kind.architectures) == 1:
        return [MemoryNeed(weights + _vocoder(model), cache, _STOCK_VOCODER_WORKSPACE)]
    return [MemoryNeed(weights, cache, _STOCK_WORKSPACE), MemoryNeed(_vocoder(model), 0, _STOCK_VOCODER_WORKSPACE)]


def room(hardware: Hardware, device: int) -> float:
    """The share of a device that we may plan for: the free memory, minus a tenth of the card as headroom."""
    return hardware.free(device) / hardware.total_gib - (1 - LARGEST_SHARE) + 1e-9
