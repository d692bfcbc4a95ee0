"""Turns the masks of spelled-out attention into the one bool mask that a fused kernel takes.

That is exact only if a mask does nothing but hide keys, and leaves each query one to see. So its values are read.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from npu_tts.porting import host_copies
from npu_tts.porting.implementations import capturing
from npu_tts.porting.scores import Mask
from npu_tts.porting.swap import Declined, NothingToGain

_MAX_UNSHARED_READS = 3


class _Reading:
    def __init__(self, mask: Mask, values: np.ndarray) -> None:
        self.hidden = values == 0 if mask.zero_hides else values != 0
        self.hides = bool(self.hidden.any())
        self.biases = (
            self.hides and mask.added and not (values[self.hidden] <= torch.finfo(mask.source.dtype).min).all()
        )
        self.blinds = self.hides and _blinds(self.hidden)
        self._visible: Tensor | None = None

    def visible(self, mask: Mask) -> Tensor:
        if self._visible is None:
            self._visible = mask.source != 0 if mask.zero_hides else mask.source == 0
        return self._visible


def _blinds(hidden: np.ndarray) -> bool:
    return bool(hidden.all(-1).any())


class MaskReader:
    """For one layer. It stops reading once that has proved to cost a wait in each call, for no gain."""

    def __init__(self) -> None:
        self._stopped: str | None = None
        self._last: list[bool] = [True]  # whether the copy that this layer read last has been used again
        self._unshared = 0

    def _read(self, source: Tensor) -> host_copies.HostCopy:
        if not source.is_cpu:
            if source.is_inference():
                raise NothingToGain("its mask was made in inference mode, so each layer would have to wait to read it")
            self._unshared = 0 if self._last[0] else self._unshared + 1
        if self._unshared >= _MAX_UNSHARED_READS:
            self._stopped = self._stopped or "each call has a mask of its own, so each would have to wait to read it"
        if self._stopped:
            raise NothingToGain(self._stopped)
        copy = host_copies.read(source, "mask")
        self._last = copy.notes["used again"] = [False]
        return copy

    def _reading(self, mask: Mask) -> _Reading:
        source = mask.source
        if copy := host_copies.known(source):
            copy.notes.get("used again", [False])[0] = True
        else:
            copy = self._read(source)
        key = source.shape, source.stride(), source.storage_offset(), mask.zero_hides, mask.added
        if copy.notes.get("view") != key:
            copy.notes |= {"view": key, "reading": _Reading(mask, copy.of(source))}
        if (reading := copy.notes["reading"]).biases:
            self._stopped = "it adds other values than 0 and minus infinity to its scores, as relative positions do"
            raise Declined(self._stopped)
        return reading

    def visible(self, masks: Sequence[Mask]) -> Tensor | None:
        """True shows a key. None if the masks hide nothing."""
        if capturing(masks[0].source.device):  # a replay may have other values
            raise NothingToGain("its mask cannot be read during a capture")
        hiding = [(mask, reading) for mask in masks if (reading := self._reading(mask)).hides]
        if not hiding:
            return None
        together = len(hiding) > 1 and _blinds(functools.reduce(np.logical_or, [each.hidden for _, each in hiding]))
        if together or hiding[0][1].blinds:
            raise NothingToGain("its mask hides every key from a query")
        return functools.reduce(torch.logical_and, [reading.visible(mask) for mask, reading in hiding])
