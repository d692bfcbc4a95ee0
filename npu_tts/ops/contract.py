"""What an operator is: a reference, and fast forms that each hold under a contract."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32)
NO_BF16 = (torch.float16, torch.float32)

# The usual dtypes by hardware, which is a chip family, "cuda" or "cpu".
EVERY_ASCEND = {"910B": FLOATS, "A3": FLOATS, "310P": NO_BF16}
NOT_ASCEND = {"cpu": FLOATS, "cuda": FLOATS}

Kernel = Callable[..., Any]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Form:
    """A fast form and its contract.

    `limits` maps a rule, in words, to its test. A test sees the call's `hardware`, its `dtype` and the sizes that
    the operator's module names.
    """

    name: str
    kernel: Kernel
    dtypes: Mapping[str, tuple[torch.dtype, ...]]
    limits: Mapping[str, Callable[[SimpleNamespace], bool]] = field(default_factory=dict)

    def objection(self, call: SimpleNamespace) -> str | None:
        """Why this form cannot serve `call`, on hardware that it lists; None if it can."""
        if call.dtype not in self.dtypes[call.hardware]:
            return f"{self.name} has no {dtype_name(call.dtype)} on {call.hardware}"
        return next((f"{self.name} needs {rule}" for rule, holds in self.limits.items() if not holds(call)), None)


@dataclass(frozen=True)
class Operator:
    name: str
    reference: Kernel
    forms: tuple[Form, ...]  # the best first
