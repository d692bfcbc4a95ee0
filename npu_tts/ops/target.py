"""The device and dtype that a model is built for, and the operator implementations chosen on the way."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from npu_tts.ops.contract import Call, Implementation, Kernel, Operator
from npu_tts.ops.policy import FastPathPolicy
from npu_tts.ops.triton.runners import StandIn, Triton


@dataclass(frozen=True)
class Choice:
    operator: str
    site: str  # the part of the model
    implementation: str
    reason: str  # why no better implementation was taken; empty if this is the best


@dataclass
class Target:
    device: torch.device
    dtype: torch.dtype
    hardware: str  # a chip family, "cuda" or "cpu"
    fused: bool = True
    choices: list[Choice] = field(default_factory=list)
    triton: Triton | StandIn | str = "Triton is switched off"  # what runs our kernels, or why nothing does
    int8: bool = False  # for the weights that a frame reads many times
    nz: bool | None = None  # Ascend's tiled weight layout; None leaves it to the chip
    policy: FastPathPolicy = field(default_factory=FastPathPolicy)

    def choose(self, operator: Operator, site: str, dtype: torch.dtype | None = None, **sizes: int) -> Kernel:
        """The best implementation of `operator` whose contract holds here. The choice is noted in `choices`."""
        if not self.fused:
            self.note(operator.name, site, "reference", "fused operators are switched off")
            return operator.reference
        call = Call(hardware=self.hardware, dtype=dtype or self.dtype, **sizes)
        objections: list[str] = []
        for implementation in (
            implementation for implementation in operator.implementations if self.hardware in implementation.dtypes
        ):
            kernel = implementation.objection(call) or self.runnable(operator, implementation, call)
            if not isinstance(kernel, str):
                self.note(operator.name, site, implementation.name, "; ".join(objections))
                return kernel
            objections.append(kernel)
        if operator.parts:
            self.note(operator.name, site, "in parts", "; ".join(objections) or f"no one kernel on {self.hardware}")
            return operator.parts(self.chooser(site), call)
        self.note(
            operator.name, site, "reference", "; ".join(objections) or f"no fast implementation on {self.hardware}"
        )
        return operator.reference

    def chooser(self, site: str) -> Callable[..., Kernel]:
        """`choose` for the operators of one site. `detail` tells two uses of an operator apart."""
        return lambda operator, dtype=None, detail="", **sizes: self.choose(operator, site + detail, dtype, **sizes)

    def runnable(self, operator: Operator, implementation: Implementation, call: Call) -> Kernel | str:
        """The implementation as a function, or why it may not be used."""
        if barred := self.policy.against_implementation(operator, implementation):
            return barred
        if implementation.name != "triton":
            return self.policy.admit(operator, implementation, call, implementation.kernel)
        if isinstance(self.triton, str):
            return self.triton
        # With no self-check, a kernel that nobody has run on this chip still gets a trial, in this process.
        if not self.policy.checked and (fault := self.triton.fault(operator, implementation, call)):
            self.policy.fallbacks.append(f"{operator.name}: {fault}")
            return fault
        return self.policy.admit(operator, implementation, call, self.triton.bind(operator, implementation))

    def note(self, operator: str, site: str, implementation: str, reason: str = "") -> None:
        if (choice := Choice(operator, site, implementation, reason)) not in self.choices:
            self.choices.append(choice)

    def put(self, tensor: Tensor) -> Tensor:
        """A host tensor on the device; if it holds floats, in the model's dtype.

        The CPU gets a copy too. A view of a mapped file would keep its neighbours in memory, beside their copies.
        """
        dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(dtype, copy=self.device.type == "cpu").contiguous().to(self.device)

    def reserve(self, size: int) -> None:
        """Have the device's allocator take one block for the next `size` bytes of weights.

        Left to itself it takes 20 MiB at a time, and matrices of 8 MiB with Ascend's padding waste a fifth of each.
        """
        if self.device.type != "cpu":
            torch.empty(size + (1 << 20), dtype=torch.uint8, device=self.device)

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        if self.device.type != "cpu" or 0 in shape:  # torch cannot change the dtype of an empty view
            return torch.zeros(shape, dtype=dtype, device=self.device)
        # numpy's zeros take memory only when written, and most of a KV cache never is.
        return torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)
