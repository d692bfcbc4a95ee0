"""A dry run that computes no values. Each call still goes through torch-npu, and is counted and timed.

There is no dispatch mode, so the host's time is torch-npu's own, and a model of any size runs. Device memory is never
written, and reads as zeros.
"""

from collections.abc import Callable
from typing import Any

import torch

from npu_tts.costmodel.work import of_triton
from npu_tts.dryrun import clock, launch_log, runtime, step_counts
from npu_tts.platform import host


def _launch_triton(kernel: Callable[..., object], *args: Any, items: int = 0) -> None:
    clock.launch("triton", of_triton(kernel.__name__, launch_log.operands_of(args), items))


def attach() -> None:
    clock.attach(torch.get_device_module("npu"))
    step_counts.count_stages()
    host.triton_launcher = _launch_triton
    runtime.library.standin_skip_values()
    runtime.library.standin_attach()
