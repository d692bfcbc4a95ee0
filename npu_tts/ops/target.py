"""The device and dtype that a model is built for, and the implementation that was chosen for each operator."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from npu_tts.ops.compare import try_examples
from npu_tts.ops.contract import REDUCED, Call, Implementation, Kernel, Operator
from npu_tts.ops.policy import FastPathPolicy
from npu_tts.ops.site import PARTS, REFERENCE, Site
from npu_tts.ops.store_rows import STORE_ROWS
from npu_tts.ops.triton.runners import StandIn, Triton

logger = logging.getLogger(__name__)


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
    nz: bool | None = None  # Ascend's tiled weight layout; None takes the chip's default
    policy: FastPathPolicy = field(default_factory=FastPathPolicy)
    try_vendor_kernels: bool = False  # give them the trial run that a Triton kernel gets when there is no self-check
    _faults: dict[str, str | None] = field(default_factory=dict, repr=False)

    def choose(self, operator: Operator, site: str, dtype: torch.dtype | None = None, **sizes: int) -> Kernel:
        """Return the best implementation of `operator` whose contract holds here, and note it in `choices`.

        That is the first in the operator's list, except at the shapes where the policy has timed another faster.
        """
        if not self.fused:
            self.note(operator.name, site, REFERENCE, "fused operators are switched off")
            return operator.reference
        call = Call(hardware=self.hardware, dtype=dtype or self.dtype, **sizes)
        objections: list[str] = []
        left = {each.name: each for each in operator.implementations if self.hardware in each.dtypes}
        last, note = PARTS if operator.parts else REFERENCE, partial(self.note, operator.name, site)

        def plain() -> Kernel:
            return operator.parts(self.chooser(site), call) if operator.parts else operator.reference

        def runnable(name: str) -> Kernel | str:
            return plain() if name == last else self.runnable(operator, left[name], call)

        for name in [name for name, each in left.items() if not each.timed_only]:
            kernel = left[name].objection(call) or runnable(name)
            del left[name]
            if not isinstance(kernel, str):
                # A variant does the work of its base and more, so it cannot be faster.
                others = [
                    *(
                        n
                        for n, each in left.items()
                        if (each.timed_only or each.variant_of != name) and not each.objection(call)
                    ),
                    last,
                ]
                reason = "; ".join(objections)
                return self.policy.select(Site(operator, site, call, name, kernel, reason, others, runnable, note))
            objections.append(kernel)
        lacking = "no one kernel" if operator.parts else "no fast implementation"
        note(last, "; ".join(objections) or f"{lacking} on {self.hardware}")
        return plain()

    def chooser(self, site: str) -> Callable[..., Kernel]:
        """Return `choose` for the operators of one site. `detail` distinguishes two uses of one operator."""
        return lambda operator, dtype=None, detail="", **sizes: self.choose(operator, site + detail, dtype, **sizes)

    @cached_property
    def store(self) -> Kernel:
        """`store(values, state, rows)` writes rows of a model's state. Most chips need no special kernel for that."""
        return self.choose(STORE_ROWS, "state") if self.hardware in REDUCED else STORE_ROWS.reference

    def runnable(self, operator: Operator, implementation: Implementation, call: Call) -> Kernel | str:
        """Return the implementation as a function, or the reason why it may not be used."""
        if barred := self.policy.against_implementation(operator, implementation):
            return barred
        kernel, untried = implementation.kernel, self.try_vendor_kernels
        if implementation.name == "triton":
            if isinstance(self.triton, str):
                return self.triton
            kernel = self.triton.bind(operator, implementation)
            untried = isinstance(self.triton, Triton) and not self.policy.checked
        if untried and (fault := self._trial_run(operator, implementation.name, kernel, call)):
            return fault
        return self.policy.admit(operator, implementation, call, kernel)

    def _trial_run(self, operator: Operator, name: str, kernel: Kernel, call: Call) -> str | None:
        """With no self-check, try a kernel in this process. Return why it failed, or None."""
        key = f"{operator.name} {name} {call}"
        if key not in self._faults:
            try:
                trials = try_examples(operator, kernel, call, self.device)
                fault = next((f"{name} {trial}" for trial in trials if not trial.passed), None)
            except Exception as error:  # each backend and each compiler raises its own types of error
                cause = str(error).strip().rpartition("\n")[2][:200]
                fault = f"{name} failed its trial run with {type(error).__name__}: {cause}"
            self._faults[key] = fault
            if fault:
                logger.warning("A kernel for %s is switched off: %s.", operator.name, fault)
                self.policy.fallbacks.append(f"{operator.name}: {fault}")
        return self._faults[key]

    def note(self, operator: str, site: str, implementation: str, reason: str = "") -> None:
        if (choice := Choice(operator, site, implementation, reason)) not in self.choices:
            self.choices.append(choice)

    def put(self, tensor: Tensor) -> Tensor:
        """Copy a host tensor to the device. Floats are converted to the model's dtype.

        It is copied on the CPU too, because a view of a mapped file would keep the neighbouring tensors in memory.
        """
        dtype = self.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(dtype, copy=self.device.type == "cpu").contiguous().to(self.device)

    def reserve(self, size: int) -> None:
        """Make the device's allocator take one block for the next `size` bytes of weights.

        By default it takes 20 MiB at a time. Matrices of 8 MiB, with Ascend's padding, would waste a fifth of each
        block.
        """
        if self.device.type != "cpu":
            torch.empty(size + (1 << 20), dtype=torch.uint8, device=self.device)

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        if self.device.type != "cpu" or 0 in shape:  # torch cannot change the dtype of an empty view
            return torch.zeros(shape, dtype=dtype, device=self.device)
        # numpy's zeros take memory only when written, and most of a KV cache never is.
        return torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)
