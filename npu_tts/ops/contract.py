"""What an operator is: a reference, and fast implementations that each hold under a contract."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32)
NO_BF16 = (torch.float16, torch.float32)

# The usual dtypes by hardware, which is a chip family, "cuda" or "cpu".
EVERY_ASCEND = {"910B": FLOATS, "A3": FLOATS, "950": FLOATS, "310P": NO_BF16}
NOT_ASCEND = {"cpu": FLOATS, "cuda": FLOATS}
# Where our Triton kernels may run. A chip family is here only if `kernels/compile_check.py` passes for it.
CUDA = {"cuda": FLOATS}
TRITON = {"910B": FLOATS, "A3": FLOATS, **CUDA}

Kernel = Callable[..., Any]
Call = SimpleNamespace  # the `hardware`, the `dtype`, and the sizes that an operator's module names
Draw = Callable[..., Tensor]  # a shape to seeded normal noise on the host, in the call's dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def tile(size: int) -> int:
    """The power of two that covers `size`, as Triton's vectors must be."""
    return 1 << (size - 1).bit_length()


def pieces(size: int, piece: int) -> int:
    return -(-size // piece)


@dataclass(frozen=True)
class Launch:
    """One call of a Triton kernel, with its results allocated. Making one needs no Triton."""

    kernel: str  # module.function, in npu_tts.ops.triton
    work: int
    args: tuple[Any, ...]
    constants: dict[str, int]
    result: Any


@dataclass(frozen=True)
class Implementation:
    """A fast implementation and its contract.

    `limits` maps a rule, in words, to its test. The `kernel` of the one named "triton" only plans: it returns a
    `Launch`.
    """

    name: str
    kernel: Kernel
    dtypes: Mapping[str, tuple[torch.dtype, ...]]
    limits: Mapping[str, Callable[[Call], bool]] = field(default_factory=dict)
    in_graphs: bool = True  # False if `kernel` includes work that a model does once, at load
    variant_of: str = (
        ""  # another implementation that launches the same vendor kernel. To switch that name off switches off both
    )

    def objection(self, call: Call) -> str | None:
        """Why this implementation cannot serve `call`, on hardware that it lists; None if it can."""
        if call.dtype not in self.dtypes[call.hardware]:
            return f"{self.name} has no {dtype_name(call.dtype)} on {call.hardware}"
        return next((f"{self.name} needs {rule}" for rule, holds in self.limits.items() if not holds(call)), None)


@dataclass(frozen=True)
class Operator:
    """`parts` builds it from smaller operators where no kernel fits, given a function that chooses each of those.

    `examples` gives arguments to try its implementations on. They reach every variant of its Triton kernel.
    """

    name: str
    reference: Kernel
    implementations: tuple[Implementation, ...]  # the best first
    parts: Callable[[Callable[..., Kernel], Call], Kernel] | None = None
    examples: Callable[[Call, Draw], Iterable[tuple[Any, ...]]] = lambda call, draw: ()
    writes: tuple[int, ...] = ()  # the arguments that it leaves results in

    def calls(self, call: Call) -> list[tuple[Any, ...]]:
        """The examples, the same each time."""
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32).to(call.dtype)

        return list(self.examples(call, draw))
