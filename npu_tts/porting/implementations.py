"""The implementation of an operator for wherever a tensor happens to be."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from npu_tts.engine.device import triton_runner
from npu_tts.ops import Target
from npu_tts.ops.compare import distance
from npu_tts.ops.contract import Call, Implementation, Kernel, Operator
from npu_tts.ops.policy import FastPathPolicy
from npu_tts.ops.triton.runners import precise
from npu_tts.platform.chips import family_of


class Chosen(NamedTuple):
    kernel: Kernel
    implementation: str
    reason: str  # why no better implementation was taken


class _TriedTarget(Target):
    """A foreign model has no self-check, so a vendor's implementation gets the trial run that a Triton kernel has."""

    def runnable(self, operator: Operator, implementation: Implementation, call: Call) -> Kernel | str:
        kernel = super().runnable(operator, implementation, call)
        if isinstance(kernel, str) or self.device.type != "npu" or implementation.name == "triton":
            return kernel
        for args in operator.calls(call):
            there = tree_map_only(Tensor, lambda tensor: tensor.to(self.device), args)
            if (error := distance(kernel(*there), precise(operator, args))) > _TRIAL_TOLERANCES:
                return f"{implementation.name} was {error:.3g} tolerances from the reference in its trial run"
        return kernel


_TRIAL_TOLERANCES = 4  # an implementation made of several kernels rounds several times
_chosen: dict[tuple[object, ...], Chosen] = {}


@functools.cache
def hardware(device: torch.device) -> str:
    if device.type != "npu":
        return device.type
    return family_of(torch.get_device_module("npu").get_device_name(device)).name


def capturing(device: torch.device) -> bool:
    return device.type in ("npu", "cuda") and torch.get_device_module(device).is_current_stream_capturing()


def choose(operator: Operator, device: torch.device, dtype: torch.dtype, **sizes: int) -> Chosen:
    """Unlike `open_target`, this leaves the current device and torch-npu's process-wide flags alone."""
    key = (operator.name, device, dtype, *sizes.items())
    if key not in _chosen:
        chip = hardware(device)
        target = _TriedTarget(device, dtype, chip, triton=triton_runner(device, chip, True, FastPathPolicy()))
        with torch.device("cpu"):  # for the trial's examples, whatever the user's default is
            kernel = _on(device, target.choose)(operator, "", **sizes)
        choice = target.choices[-1]
        _chosen[key] = Chosen(
            _on(device, kernel) if choice.implementation == "triton" else kernel, choice.implementation, choice.reason
        )
    return _chosen[key]


def _on(device: torch.device, function: Kernel) -> Kernel:
    """Triton launches on the current device, wherever its tensors are."""
    if device.type == "cpu":
        return function

    def run(*args: object, **kwargs: object) -> object:
        with torch.get_device_module(device).device(device):
            return function(*args, **kwargs)

    return run
