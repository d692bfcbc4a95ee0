"""Caches a tensor that is computed from weights, and computes it again when the weights change."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_tts.porting.implementations import capturing

_SAMPLED_VALUES = 32


def _stamp(source: Tensor) -> tuple[Any, ...]:
    """A write through `.data` does not change the version. On the CPU reading is cheap, so some values are added."""
    values = source.detach().flatten()[:: 1 + source.numel() // _SAMPLED_VALUES].tolist() if source.is_cpu else None
    return source._version, source.data_ptr(), values


def _stamps(result: Any) -> list[tuple[Any, ...]]:
    """The model gets a folded weight itself and may write to it, so the result is watched too."""
    return [_stamp(result)] if isinstance(result, Tensor) else []


class Derived:
    def __init__(self, compute: Callable[..., Any]) -> None:
        self._compute = compute
        self._kept: list[Any] = []  # the stamps, the result, and weak references to the sources' storages

    def __call__(self, *sources: Tensor) -> Any:
        if any(source.is_inference() for source in sources):  # inference tensors have no version counter
            return self._compute(*sources)
        stamps, kept = [_stamp(source) for source in sources], self._kept[:]
        if kept and kept[0] == stamps + _stamps(kept[1]):
            return kept[1]
        with torch.inference_mode(False), torch.no_grad():
            result = self._compute(*sources)
        if not capturing(sources[0].device):  # a capture computes nothing
            # A move or a cast frees the sources. Drop the result then, before their addresses can be reused.
            forget = self._kept.clear
            watchers = [weakref.ref(source.untyped_storage(), lambda _: forget()) for source in sources]
            self._kept[:] = stamps + _stamps(result), result, watchers
        return result
