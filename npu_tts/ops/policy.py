"""Who is asked before a fast path is taken."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from npu_tts.ops.contract import Call, Implementation, Kernel, Operator

# Paths that stand for many others.
FUSED, GRAPHS = "fused", "graphs"


def implementation_path(operator: Operator, implementation: Implementation) -> str:
    return f"{operator.name}:{implementation.name}"


def graph_path(function: str) -> str:
    return f"graph:{function}"


@dataclass
class FastPathPolicy:
    """Holds the fast paths that may not be used. In the self-check's own process, a subclass tries the others."""

    barred: Mapping[str, str] = field(default_factory=dict)  # why, by path
    graph_limit: int | None = None  # if the device was found to hold fewer graphs than its chip's table says
    checked: bool = False  # every path that is not barred has its trial in the self-check
    summary: str = "not run"
    fallbacks: list[str] = field(default_factory=list)  # each slower path that nobody asked for

    def against_implementation(self, operator: Operator, implementation: Implementation) -> str | None:
        reason = self._against(
            implementation_path(operator, implementation),
            implementation.name,
            implementation.variant_of,
            operator.name,
            FUSED,
        )
        return reason and f"{implementation.name} {reason}"

    def against_graphs(self, function: str) -> str | None:
        reason = self._against(graph_path(function), GRAPHS)
        return reason and f"its capture {reason}"

    def _against(self, *paths: str) -> str | None:
        return next((self.barred[path] for path in paths if path in self.barred), None)

    def admit(self, operator: Operator, implementation: Implementation, call: Call, kernel: Kernel) -> Kernel:
        """What the model calls for an implementation that has been chosen."""
        return kernel

    def warm_up(self, function: str, build: Callable[[], Any]) -> Any:
        """`build` makes one bucket of a graphed function, and runs it once."""
        return build()

    def capture(self, function: str, record: Callable[[], None], graphs: int) -> None:
        record()
