"""Merges two parameters into one tensor without using more memory. Each parameter becomes a view of its half.

Nothing else refers to the merged tensor, so a move or a cast frees it. The next call merges the halves again.
"""

from typing import Any

import torch
from torch import Tensor, nn

from npu_tts.porting.swap import require_no_capture


def _adjacent(first: Tensor, second: Tensor) -> bool:
    return (
        second.data_ptr() == first.data_ptr() + first.nbytes
        and first.untyped_storage().nbytes() >= (first.storage_offset() + 2 * first.numel()) * first.itemsize
        and first.is_contiguous()
        and second.is_contiguous()
    )


def joined(first: Tensor, second: Tensor) -> Tensor:
    if not _adjacent(first, second):
        require_no_capture(first.device)
        with torch.inference_mode(first.is_inference()), torch.no_grad():
            first.data, second.data = torch.cat([first, second]).contiguous().chunk(2)
    return first.as_strided((2 * len(first), *first.shape[1:]), first.stride())


def separate(first: Tensor, second: Tensor) -> None:
    if _adjacent(first, second):
        with torch.inference_mode(first.is_inference()), torch.no_grad():
            first.data, second.data = first.clone(), second.clone()


def save_apart(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A state_dict hook that gives each half a storage of its own, as safetensors' `save_model` demands."""
    for name, _ in module.named_parameters():
        half = state.get(prefix + name)
        if type(half) is not Tensor or half.device.type not in ("cpu", "cuda") or not half.is_contiguous():
            continue  # torch-npu describes a layout in each storage, which a window on it would lack
        if half.untyped_storage().nbytes() == 2 * half.nbytes:
            start = half.storage_offset() * half.itemsize
            window = half.untyped_storage()[start : start + half.nbytes]
            state[prefix + name] = half.new_empty(0).set_(window, 0, half.shape, half.stride())
