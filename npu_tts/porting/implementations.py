"""Chooses the implementation of an operator for the device that a tensor is on."""

import functools
from typing import NamedTuple

import torch

from npu_tts.engine.device import triton_runner
from npu_tts.ops import Target
from npu_tts.ops.contract import Kernel, Operator
from npu_tts.ops.policy import FastPathPolicy
from npu_tts.options import Options
from npu_tts.platform.chips import family_of


class Chosen(NamedTuple):
    kernel: Kernel
    implementation: str
    reason: str  # why no better implementation was taken


_chosen: dict[tuple[object, ...], Chosen] = {}


@functools.cache
def hardware(device: torch.device) -> str:
    if device.type != "npu":
        return device.type
    return family_of(torch.get_device_module("npu").get_device_name(device)).name


def capturing(device: torch.device) -> bool:
    return device.type in ("npu", "cuda") and torch.get_device_module(device).is_current_stream_capturing()


def choose(operator: Operator, device: torch.device, dtype: torch.dtype, **sizes: int) -> Chosen:
    """Unlike `open_target`, this changes neither the current device nor torch-npu's process-wide flags."""
    key = (operator.name, device, dtype, *sizes.items())
    if key not in _chosen:
        chip = hardware(device)
        triton = triton_runner(device, chip, Options.of().triton, FastPathPolicy())
        target = Target(device, dtype, chip, triton=triton, try_vendor_kernels=device.type == "npu")
        with torch.device("cpu"):  # for the trial's examples, whatever the user's default is
            kernel = _on(device, target.choose)(operator, "", **sizes)
        choice = target.choices[-1]
        if choice.implementation == "triton":
            kernel = _on(device, kernel)
        _chosen[key] = Chosen(kernel, choice.implementation, choice.reason)
    return _chosen[key]


def _on(device: torch.device, function: Kernel) -> Kernel:
    """Make `device` current during the call. Triton launches on the current device, wherever the tensors are."""
    if device.type == "cpu":
        return function

    def run(*args: object, **kwargs: object) -> object:
        with torch.get_device_module(device).device(device):
            return function(*args, **kwargs)

    return run
