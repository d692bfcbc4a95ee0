"""Finds shapes that depend on data. No graph can hold the code that makes one."""

import threading
from typing import Any

import torch
from torch import Tensor

from npu_tts.dryrun import capture, findings, frames
from npu_tts.dryrun.values import leaves

_FIX = "Give it a fixed size, or one of a few, and mask the rest with torch.where. Then capture the code as a graph."
_PATIENCE = 8  # operators, within which a number that was read must be used as a size


class _Read(threading.local):
    """The last whole number that the host read from the device."""

    left = 0
    number = 0
    location: frames.Location | None = None


read = _Read()


def found(cause: str, location: frames.Location | None = None) -> None:
    if not capture.capturing() and not frames.sets_up(frames.stack()):
        detail = f"{cause} gives a shape that depends on data, which would stop a capture"
        findings.note("not_for_graphs", detail, _FIX, location, eager=True)


def number_read(number: Any) -> None:
    if isinstance(number, int | float) and number > 1 and number % 1 == 0:
        read.left, read.number, read.location = _PATIENCE, int(number), frames.here()


def after_operator(op: Any, args: Any, result: Any) -> None:
    """Call it while `read.left` is above 0. A size is an argument that is new in the result's shape."""
    read.left -= 1
    given = [*leaves(args)]
    is_given = any(type(each) in (int, float) and each == read.number for each in given)
    if is_given and isinstance(result, Tensor) and not result.is_cpu:
        is_new = not any(read.number in each.shape for each in given if isinstance(each, Tensor))
        if (is_new and read.number in result.shape) or op.overloadpacket is torch.ops.aten.constant_pad_nd:
            read.left = 0
            found(f"a number that is read from the device, and passed to {op._schema.name},", read.location)
