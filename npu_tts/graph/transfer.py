"""Copies any number of tensors between host and device, with one launch or one wait."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from npu_tts.tracing import stage
from npu_tts.tracing.ranges import DEVICE_WAIT

_ALIGNMENT = 512  # what the device allocators give a tensor of its own


class Upload:
    """Fixed device tensors, shaped like `examples`, that one asynchronous copy refills from the host."""

    def __init__(self, examples: Sequence[Tensor], device: torch.device) -> None:
        *self._starts, size = accumulate((-(-t.nbytes // _ALIGNMENT) * _ALIGNMENT for t in examples), initial=0)
        self._block = torch.empty(size, dtype=torch.uint8, device=device)
        self.tensors = self._views(self._block, examples)

    def _views(self, block: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
        return [block[at : at + t.nbytes].view(t.dtype).view(t.shape) for at, t in zip(self._starts, like, strict=True)]

    @stage("transfer")
    def send(self, tensors: Sequence[Tensor]) -> None:
        pinned = not self._block.is_cpu
        # Use a new block each time, because the last copy may still be reading its own. The pinned allocator tracks
        # that.
        staging = torch.empty(len(self._block), dtype=torch.uint8, pin_memory=pinned)
        for place, tensor in zip(self._views(staging, tensors), tensors, strict=True):
            place.copy_(tensor)
        self._block.copy_(staging, non_blocking=True)


@stage("transfer")
def start_download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Host copies of `tensors`, which are valid after the next `wait`."""
    return [
        t.clone() if t.is_cpu else torch.empty(t.shape, dtype=t.dtype, pin_memory=True).copy_(t, non_blocking=True)
        for t in tensors
    ]


def wait(device: torch.device) -> None:
    if device.type != "cpu":
        with stage("transfer"), stage(DEVICE_WAIT):
            torch.get_device_module(device).current_stream(device).synchronize()


def download(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Host copies of `tensors`, after a single wait for the device."""
    copies = start_download(tensors)
    wait(device)
    return copies
