"""Runs a `Launch`, either with Triton or, under the dry run, with the reference of its operator."""

import importlib
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from npu_tts.ops.compare import precise
from npu_tts.ops.contract import Implementation, Kernel, Launch, Operator

logger = logging.getLogger(__name__)


def source_of(launch: Launch) -> Any:
    module, _, name = launch.kernel.partition(".")
    return getattr(importlib.import_module(f"npu_tts.ops.triton.{module}"), name)


class Triton:
    """Launches kernels with the installed Triton. `programs` is the largest size of a grid."""

    def __init__(self, device: torch.device, programs: int) -> None:
        self._device, self._programs = device, programs

    def __str__(self) -> str:
        version = importlib.import_module("triton").__version__
        return f"{version}; a kernel is used only after a trial run on this device"

    def bind(self, operator: Operator, implementation: Implementation) -> Kernel:
        def run(*args: Any) -> Any:
            launch = implementation.kernel(*args)
            source_of(launch)[(min(launch.work, self._programs),)](launch.work, *launch.args, **launch.constants)
            return launch.result

        return run


class StandIn:
    """For the dry run. `launch(step, *tensors)` counts one kernel, and calls `step` with host views of the tensors."""

    def __init__(self, launch: Callable[..., None]) -> None:
        self._launch = launch

    def __str__(self) -> str:
        return "the dry run counts each kernel as one launch, and computes its values with PyTorch"

    def bind(self, operator: Operator, implementation: Implementation) -> Kernel:
        def run(*args: Any) -> Any:
            launch = implementation.kernel(*args)
            leaves, structure = tree_flatten((args, launch.result))

            def step(*on_host: Any) -> None:
                inputs, places = tree_unflatten(on_host, structure)
                for place, value in zip(tree_leaves(places), tree_leaves(precise(operator, *inputs)), strict=True):
                    if place.data_ptr() != value.data_ptr():
                        place.copy_(value)

            step.__name__ = operator.name
            self._launch(step, *leaves, items=launch.work)
            return launch.result

        return run


def installed(device: torch.device) -> Triton | str:
    """Return the Triton that supports `device`, or the reason why there is none."""
    package, backend = ("triton-ascend", "ascend") if device.type == "npu" else ("triton", "nvidia")
    try:
        if backend not in importlib.import_module("triton.backends").backends:
            return f"the installed Triton is not the one for {'Ascend' if device.type == 'npu' else 'CUDA'}"
        if device.type != "npu":
            return Triton(device, programs=2**31 - 1)
        driver = importlib.import_module("triton.runtime").driver.active
        return Triton(device, driver.utils.get_device_properties(device.index)["num_vectorcore"])
    except Exception as error:  # its driver compiles C++ against CANN on first use
        if isinstance(error, ModuleNotFoundError) and error.name in ("triton", "triton.backends"):
            return f"{package} is not installed"
        logger.warning("%s cannot start, so its kernels are switched off: %r", package, error)
        return f"{package} cannot start ({type(error).__name__})"
