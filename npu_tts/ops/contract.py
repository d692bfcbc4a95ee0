"""An operator is a PyTorch reference and some fast implementations. Each implementation has a contract."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from npu_tts.platform import chips

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32)

Dtypes = dict[str, tuple[torch.dtype, ...]]  # by hardware, which is the name of a chip family, "cuda" or "cpu"
Kernel = Callable[..., Any]
Call = SimpleNamespace  # has `hardware`, `dtype`, and the sizes that the docstring of the operator's module lists
Draw = Callable[..., Tensor]  # takes a shape, and returns seeded normal noise on the host in the call's dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def on_ascend(dtypes: Iterable[torch.dtype], **columns: object) -> Dtypes:
    """For each chip family with fused operators and with these values in its columns: those of `dtypes` that it has."""
    return {
        family.name: tuple(dtype for dtype in dtypes if dtype_name(dtype) in family.dtypes)
        for family in chips.FAMILIES
        if family.operators != "none" and family.name in chips.names(**columns)
    }


EVERY_ASCEND = on_ascend(FLOATS)
CUDA: Dtypes = {"cuda": FLOATS}
NOT_ASCEND = {"cpu": FLOATS, **CUDA}
TRITON = on_ascend(FLOATS, triton=True) | CUDA
REDUCED = chips.names(operators="reduced")  # the chip families that have fewer fused operators, with more limits


def on_reduced_chips(rule: str, holds: Callable[[Call], bool]) -> dict[str, Callable[[Call], bool]]:
    """A limit of a contract that only the chip families in `REDUCED` have."""
    return {f"{rule} on {' and '.join(REDUCED)}": lambda c: c.hardware not in REDUCED or holds(c)}


def tile(size: int) -> int:
    """The smallest power of two that is at least `size`. The length of a Triton vector must be a power of two."""
    return 1 << (size - 1).bit_length()


def pieces(size: int, piece: int) -> int:
    return -(-size // piece)


@dataclass(frozen=True)
class Launch:
    """One call of a Triton kernel, with its results already allocated. Making one does not import Triton."""

    kernel: str  # module.function, in npu_tts.ops.triton
    work: int  # the number of independent items
    args: tuple[Any, ...]
    constants: dict[str, int]
    result: Any


@dataclass(frozen=True)
class Implementation:
    """A fast implementation and its contract, which is `dtypes` and `limits`.

    `limits` maps each rule, in words, to its test. If the name is "triton", `kernel` only returns a `Launch`.
    """

    name: str
    kernel: Kernel
    dtypes: Dtypes
    limits: Mapping[str, Callable[[Call], bool]] = field(default_factory=dict)
    in_graphs: bool = True  # False if `kernel` includes work that a model does only once, at load
    variant_of: str = ""  # another implementation with the same vendor kernel. Switching it off also switches this off
    timed_only: bool = False  # it is used only at the shapes where a timing finds it the fastest

    def objection(self, call: Call) -> str | None:
        """Why the contract excludes `call`, or None. The hardware of `call` must be in `dtypes`."""
        if call.dtype not in self.dtypes[call.hardware]:
            return f"{self.name} has no {dtype_name(call.dtype)} on {call.hardware}"
        return next((f"{self.name} needs {rule}" for rule, holds in self.limits.items() if not holds(call)), None)


@dataclass(frozen=True)
class Operator:
    """If no implementation fits, `parts` builds the operator from smaller ones. It gets a function that chooses them.

    `examples` yields arguments on which to try the implementations. They must reach every variant of a Triton kernel.
    """

    name: str
    reference: Kernel
    implementations: tuple[Implementation, ...]  # the best comes first
    parts: Callable[[Callable[..., Kernel], Call], Kernel] | None = None
    examples: Callable[[Call, Draw], Iterable[tuple[Any, ...]]] = lambda call, draw: ()
    writes: tuple[int, ...] = ()  # the arguments in which it stores results
    overwrites: tuple[int, ...] = ()  # the arguments that an implementation may destroy

    def calls(self, call: Call) -> list[tuple[Any, ...]]:
        """The examples. They have the same values each time."""
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32).to(call.dtype)

        return list(self.examples(call, draw))
