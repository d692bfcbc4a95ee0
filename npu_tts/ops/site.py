"""One use of an operator in a model. The implementation may differ from one shape to the next."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from npu_tts.ops.compare import shapes_of
from npu_tts.ops.contract import Call, Kernel, Operator

PARTS, REFERENCE = "in parts", "reference"


def shape_key(args: Sequence[Any]) -> str:
    """The shapes of a call's tensors, and its whole numbers, as in "8x1x1024 1024"."""
    sizes = (
        leaf if isinstance(leaf, torch.Size) else [leaf] for leaf in shapes_of(args) if type(leaf) in (torch.Size, int)
    )
    return " ".join("x".join(map(str, size)) or "1" for size in sizes)


def listed(sizes: Sequence[int]) -> str:
    *others, last = sorted({*sizes})
    return f"{', '.join(map(str, others))} and {last}" if others else str(last)


@dataclass(eq=False)
class Site:
    operator: Operator
    name: str  # the part of the model
    call: Call
    first: str  # the implementation that is used unless another is timed faster
    kernel: Kernel
    reason: str  # why none that comes before it was taken
    challengers: list[str]  # the others whose contracts hold
    runnable: Callable[[str], Kernel | str]  # gives one of those, or why it may not be used
    note: Callable[[str, str], None]  # puts an implementation and a reason in the start-up table
    kernels: dict[str, Kernel] = field(default_factory=dict)  # the challengers that have been built

    @property
    def key(self) -> str:
        sizes = (f"{name}={value}" for name, value in vars(self.call).items() if name != "hardware")
        return f"{self.operator.name} in {self.name} ({', '.join(sizes)})"

    def build(self, name: str) -> Kernel | None:
        if name in self.challengers and name not in self.kernels:
            if isinstance(kernel := self.runnable(name), str):
                self.challengers = [other for other in self.challengers if other != name]
            else:
                self.kernels[name] = kernel
        return self.kernels.get(name)

    def with_picks(self, picks: Mapping[str, str]) -> Kernel:
        """`picks` has the fastest implementation for each `shape_key`. A shape that it lacks gets the first one."""
        won = defaultdict(list)
        for shape, name in picks.items():
            won[name if self.build(name) else self.first].append(int(shape.partition(" ")[0].partition("x")[0]))
        if self.first in won or not won:
            self.note(self.first, self.reason)
        for name in self.kernels:
            where = f" for batches of {listed(won[name])}" if len(won) > 1 else ""
            self.note(name, f"timed faster than {self.first}{where}")
        if not self.kernels:
            return self.kernel
        return lambda *args: self.kernels.get(picks.get(shape_key(args), ""), self.kernel)(*args)
