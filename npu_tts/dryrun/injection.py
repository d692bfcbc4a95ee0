"""Causes the faults that `--fault` asks for, inside the command."""

import ctypes
import os
import resource
import signal
from collections.abc import Sequence

import torch
from torch import Tensor

from npu_tts.dryrun import clock, faults
from npu_tts.dryrun.runtime import library

_CAPTURE_ERRORS = {"refuse": 207000, "streams": 207008}  # CANN's codes for "not supported" and "no stream resource"
_faults = faults.switched_on()
_device_error: list[str] = []


def inject(place: str, size: int, capturing: bool = False) -> bool:
    """Call it before the work at `place`. It may raise, hang or crash. Returns whether the result must be wrong."""
    if _device_error:
        raise RuntimeError(_device_error[0])
    kinds = [fault.kind for fault in _faults if fault.hits(place, size)]
    for kind in kinds:
        if kind in _CAPTURE_ERRORS and place == faults.CAPTURE:
            library.standin_fail_capture(_CAPTURE_ERRORS[kind])  # torch-npu raises its own error
        elif kind == "refuse" and capturing:
            raise RuntimeError(f"dry run: an injected fault: {place} cannot be captured")
        elif kind == "exception":  # as after an AI Core's error, the device does nothing more for this process
            _device_error.append(f"dry run: an injected fault: the device failed in {place}")
            raise RuntimeError(_device_error[0])
        elif kind == "slow" and place != faults.REPLAY:  # the clock looks for that one by itself
            clock.operator.slow = True
        elif kind == "memory":
            torch.empty(1 << 40, dtype=torch.uint8, device="npu")
        elif kind in ("crash", "kill"):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.kill(os.getpid(), signal.SIGSEGV if kind == "crash" else signal.SIGKILL)
        while kind == "hang":
            ctypes.PyDLL(None).sleep(3600)  # with the interpreter's lock held, so no thread of this process can help
    return "wrong" in kinds


def faulty_mask(hidden: Tensor | None, queries: int, keys: int) -> Tensor | None:
    """The mask that a faulty attention uses. From some key on, it hides all the keys or none of them."""
    parts = ["decode" if queries == 1 else "prefill", *["mask"] * (hidden is not None)]
    for fault in _faults:
        if any(fault.hits(f"{faults.ATTENTION}.{part}", keys - 1) for part in parts):
            hidden = torch.zeros(queries, keys, dtype=torch.bool) if hidden is None else hidden.clone()
            hidden[..., max(1, fault.size) :] = fault.kind == "drop"
    return hidden


def rows(args: tuple[object, ...]) -> int:
    return len(args[0]) if args and isinstance(args[0], Tensor) and args[0].dim() else 0


def corrupt(results: Sequence[object], arguments: Sequence[object]) -> None:
    """Makes one row wrong but finite. If there is no result, it takes the largest argument, which is a cache."""
    tensors = [leaf for leaf in results if isinstance(leaf, Tensor)]
    result = tensors[0] if tensors else max((leaf for leaf in arguments if isinstance(leaf, Tensor)), key=torch.numel)
    last = result[-1] if result.dim() else result
    if result.is_floating_point():
        last.mul_(0.5)
    else:
        last.copy_(last == 0)
