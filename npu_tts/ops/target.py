"""The device and dtype that a model is built for, and the operator forms chosen on the way."""

import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from npu_tts.ops.contract import Kernel, Operator


@dataclass(frozen=True)
class Choice:
    operator: str
    site: str  # the part of the model
    form: str
    reason: str  # why no better form was taken; empty if this is the best


@dataclass
class Target:
    device: torch.device
    dtype: torch.dtype
    hardware: str  # a chip family, "cuda" or "cpu"
    fused: bool = True
    choices: list[Choice] = field(default_factory=list)

    def choose(self, operator: Operator, site: str, dtype: torch.dtype | None = None, **sizes: int) -> Kernel:
        """The best form of `operator` whose contract holds here. The choice is noted in `choices`."""
        call = SimpleNamespace(hardware=self.hardware, dtype=dtype or self.dtype, **sizes)
        forms = [form for form in operator.forms if self.hardware in form.dtypes] if self.fused else []
        objections: list[str] = []
        for form in forms:
            objection = form.objection(call)
            if objection is None:
                self.choices.append(Choice(operator.name, site, form.name, "; ".join(objections)))
                return form.kernel
            objections.append(objection)
        absent = f"no fast form on {self.hardware}" if self.fused else "fused operators are switched off"
        self.choices.append(Choice(operator.name, site, "reference", "; ".join(objections) or absent))
        return operator.reference

    def put(self, tensor: Tensor) -> Tensor:
        """A host tensor on the device; if it holds floats, in the model's dtype."""
        if tensor.is_floating_point():
            tensor = tensor.to(self.dtype)
        return tensor.contiguous().to(self.device)

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        if self.device.type != "cpu":
            return torch.zeros(shape, dtype=dtype, device=self.device)
        # numpy's zeros take memory only when written, and most of a KV cache never is.
        return torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)
