"""A dry run that computes no values. Each call still goes through torch-npu, and is counted and timed.

There is no dispatch mode, so the host's time is torch-npu's own, and a model of any size runs. Device memory is never
written, and reads as zeros.
"""

from collections.abc import Callable
from typing import Any

import torch

from npu_tts.costmodel.work import of_triton
from npu_tts.dryrun import accounts, clock, launch_log, runtime
from npu_tts.dryrun.keyed_counts import STEP
from npu_tts.platform import host
from npu_tts.tracing import ranges


def _launch_triton(kernel: Callable[..., object], *args: Any, items: int = 0) -> None:
    clock.launch("triton", of_triton(kernel.__name__, launch_log.operands_of(args), items), args)


class _Stage:
    """Opens a stage's account. It does as little as it can, because the host's time is being measured."""

    def __init__(self, label: str) -> None:
        self._key = STEP, label.removeprefix(ranges.STAGE_PREFIX)

    def __enter__(self) -> None:
        clock.settle()
        accounts.thread.open += (self._key,)

    def __exit__(self, *error: object) -> None:
        clock.settle()
        accounts.thread.open = accounts.thread.open[:-1]


def attach() -> None:
    clock.attach(torch.get_device_module("npu"))
    ranges.stage_counters.append(_Stage)
    host.triton_launcher = _launch_triton
    runtime.library.standin_skip_values()
    runtime.library.standin_attach()
