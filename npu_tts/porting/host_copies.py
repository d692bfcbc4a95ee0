"""Host copies of masks and windows. The host waits for each copy, so a tensor is read once until it changes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from npu_tts.porting.implementations import capturing
from npu_tts.porting.swap import NotYet

_MAX_BYTES = 1 << 24


@dataclass
class HostCopy:
    stamp: tuple[Any, ...]
    storage: np.ndarray  # all of it, because a model takes a new slice of one mask at each step
    notes: dict[Any, Any] = field(default_factory=dict)  # what a reader has worked out from these values

    def of(self, view: Tensor) -> np.ndarray:
        size = self.storage.itemsize
        strides = [size * stride for stride in view.stride()]
        return np.ndarray(view.shape, self.storage.dtype, self.storage.data, size * view.storage_offset(), strides)


_copies = WeakIdKeyDictionary()


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _stamp(tensor: Tensor) -> tuple[Any, ...]:
    return (None if tensor.is_inference() else tensor._version), tensor.untyped_storage().data_ptr(), tensor.dtype


def known(tensor: Tensor) -> HostCopy | None:
    found = _copies.get(_base(tensor))
    return found if found and found.stamp == _stamp(tensor) else None


def read(tensor: Tensor, what: str) -> HostCopy:
    """Nothing is kept for a tensor on the host, or for an inference tensor, whose changes PyTorch does not count."""
    size = tensor.untyped_storage().nbytes()
    if not tensor.is_cpu and size > _MAX_BYTES:
        raise NotYet(f"its {what} is too large to read back, with over {_MAX_BYTES >> 20} MiB")
    if capturing(tensor.device):
        raise NotYet(f"its {what} cannot be read during a capture")
    values = tensor.detach().as_strided((size // tensor.itemsize,), (1,), 0).cpu()
    copy = HostCopy(_stamp(tensor), (values.float() if values.dtype is torch.bfloat16 else values).numpy())
    if not tensor.is_cpu and not tensor.is_inference():
        _copies[_base(tensor)] = copy
    return copy
