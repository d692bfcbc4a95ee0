"""What carries out a `Launch`: Triton itself, or under the dry run the operator's reference."""

import importlib
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from npu_tts.ops.compare import distance
from npu_tts.ops.contract import Call, Implementation, Kernel, Launch, Operator

logger = logging.getLogger(__name__)


def source_of(launch: Launch) -> Any:
    module, _, name = launch.kernel.partition(".")
    return getattr(importlib.import_module(f"npu_tts.ops.triton.{module}"), name)


def precise(operator: Operator, args: Any) -> Any:
    """The reference on host tensors, in float64 from its first argument on, as a kernel that rounds once would be."""
    first, *rest = args
    return operator.reference(first.double() if first.is_floating_point() else first, *rest)


def deviation(operator: Operator, kernel: Kernel, args: Any, device: torch.device) -> float:
    """The worst error of `kernel` on these host arguments, in units of the tolerance. Written arguments count too."""
    there = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), args)
    here = tree_map_only(Tensor, Tensor.clone, args)
    return distance((kernel(*there), there), (precise(operator, here), here))


class Triton:
    """Launches through the installed Triton. `programs` bounds a grid."""

    def __init__(self, device: torch.device, programs: int) -> None:
        self._device, self._programs = device, programs
        self._faults: dict[str, str | None] = {}

    def __str__(self) -> str:
        return (
            f"{importlib.import_module('triton').__version__}; a kernel is used only after a trial run on this device"
        )

    def bind(self, operator: Operator, implementation: Implementation) -> Kernel:
        def run(*args: Any) -> Any:
            launch = implementation.kernel(*args)
            source_of(launch)[(min(launch.work, self._programs),)](launch.work, *launch.args, **launch.constants)
            return launch.result

        return run

    def fault(self, operator: Operator, implementation: Implementation, call: Call) -> str | None:
        """Why the kernel cannot be trusted here. It is compiled, run and compared with its reference to find out."""
        key = f"{operator.name} {call}"
        if key not in self._faults:
            self._faults[key] = fault = self._trial(operator, self.bind(operator, implementation), call)
            if fault:
                logger.warning("The Triton kernel for %s is switched off: %s.", operator.name, fault)
        return self._faults[key]

    def _trial(self, operator: Operator, kernel: Kernel, call: Call) -> str | None:
        try:
            worst = max(deviation(operator, kernel, args, self._device) for args in operator.calls(call))
        except Exception as error:  # each Triton backend, and each compiler behind it, has its own family of errors
            cause = str(error).strip().rpartition("\n")[2][:200]
            return f"triton failed its trial run with {type(error).__name__}: {cause}"
        return None if worst <= 1 else f"triton was {worst:.3g} tolerances from the reference in its trial run"


class StandIn:
    """For the dry run. `launch(step, *tensors)` counts one kernel, and calls `step` with their bytes on the host."""

    def __init__(self, launch: Callable[..., None]) -> None:
        self._launch = launch

    def __str__(self) -> str:
        return "the dry run counts each kernel as one launch, and computes its values with PyTorch"

    def bind(self, operator: Operator, implementation: Implementation) -> Kernel:
        def run(*args: Any) -> Any:
            result = implementation.kernel(*args).result
            leaves, structure = tree_flatten((args, result))

            def step(*on_host: Any) -> None:
                inputs, places = tree_unflatten(on_host, structure)
                for place, value in zip(tree_leaves(places), tree_leaves(precise(operator, inputs)), strict=True):
                    if place.data_ptr() != value.data_ptr():
                        place.copy_(value)

            step.__name__ = operator.name
            self._launch(step, *leaves)
            return result

        return run

    def fault(self, operator: Operator, implementation: Implementation, call: Call) -> None:
        """None: an implementation lists only the chips for which Huawei's compiler takes it."""


def installed(device: torch.device) -> Triton | str:
    """The Triton that can drive `device`, or why there is none."""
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
