"""Operators whose output size depends on data. The stand-in computes nothing, so the CPU must compute them first."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_tts.costmodel.work import of_kernel
from npu_tts.dryrun import clock, launch_log, runtime, values
from npu_tts.dryrun.values import leaves, on_host

aten = torch.ops.aten

# For most of them, such as nonzero, torch-npu asks the stand-in for the size, and gets the largest possible one. For
# those in READ_BACK it reads what one of its own kernels wrote, which is garbage here.
READ_BACK = {aten.bincount, aten.equal, aten.allclose, aten.one_hot, aten.repeat_interleave}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
OPERATORS = READ_BACK | INDEXING


def masks(op: Any, args: Any) -> list[Tensor]:
    indices = args[1] if op.overloadpacket in INDEXING else ()
    return [index for index in indices if index is not None and index.dtype in (torch.bool, torch.uint8)]


def is_replaced(op: Any) -> bool:
    """For an operator that asked for a size: whether the answer was only a guess, so its result must be replaced."""
    return op.overloadpacket not in INDEXING and (not op._schema.is_mutable or op._schema.arguments[-1].name == "out")


def prepare(op: Any, args: Any, kwargs: dict[str, Any]) -> Callable[..., None] | None:
    """Call just before torch-npu runs one of OPERATORS. Returns what must run in its place, if it cannot run here."""
    packet = op.overloadpacket
    if packet in INDEXING:
        for mask in masks(op, args):
            runtime.library.standin_expect(ctypes.c_int64(int(on_host(mask).count_nonzero())))
        return None
    if packet is aten.repeat_interleave:
        sized = isinstance(args[min(1, len(args) - 1)], Tensor) and kwargs.get("output_size") is None
    else:
        sized = packet is not aten.one_hot or len(args) == 1 or args[1] < 0
    return _launch_and_wait if sized else None


def _launch_and_wait(*args: Any, **kwargs: Any) -> None:
    """Counts one launch and one sync, which is the least that such an operator can cost."""
    clock.launch("stand_in", of_kernel("sum", launch_log.operands_of(args)))
    stream = torch.get_device_module("npu").current_stream()
    super(type(stream), stream).synchronize()  # the plain method would be a finding of its own


def from_cpu(op: Any, args: Any, kwargs: dict[str, Any], function: Callable[..., Any]) -> Any:
    """Compute an operator, and only then make room on the device for its results."""
    results = function(*on_host(args), **{name: on_host(value) for name, value in kwargs.items() if name != "out"})
    if "out" in kwargs:
        placed = [kwargs["out"].resize_(results.shape)]
    elif op._schema.is_mutable:
        return args[0]
    else:
        placed = [_room_for(each) if isinstance(each, Tensor) else each for each in leaves(results)]
    values.store(on_host(placed), results)
    if isinstance(results, list):
        return placed
    return tuple(placed) if isinstance(results, tuple) else placed[0]


def _room_for(result: Tensor) -> Tensor:
    return torch.empty(result.shape, dtype=result.dtype, device="npu")
