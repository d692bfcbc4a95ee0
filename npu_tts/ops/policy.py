"""The policy that says which fast paths may be used. A fast path is an implementation or the graphs of a function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from npu_tts.ops.contract import Call, Implementation, Kernel, Operator

FUSED, GRAPHS = "fused", "graphs"  # these two paths stand for all implementations and for all graphs


def implementation_path(operator: Operator, implementation: Implementation) -> str:
    return f"{operator.name}:{implementation.name}"


def graph_path(function: str) -> str:
    return f"graph:{function}"


@dataclass
class FastPathPolicy:
    """Holds the fast paths that are switched off. The self-check and verify subclass it to watch the others."""

    barred: Mapping[str, str] = field(default_factory=dict)  # the reason, for each path that is switched off
    graph_limit: int | None = None  # set if the device holds fewer graphs than the chip table says
    checked: bool = False  # whether the self-check tries every path that is not barred
    summary: str = "not run"
    fallbacks: list[str] = field(default_factory=list)  # each slower path that the user did not ask for

    def against_implementation(self, operator: Operator, implementation: Implementation) -> str | None:
        """Why this implementation may not be used, or None."""
        reason = self._against(
            implementation_path(operator, implementation),
            implementation.name,
            implementation.variant_of,
            operator.name,
            FUSED,
        )
        return reason and f"{implementation.name} {reason}"

    def against_graphs(self, function: str) -> str | None:
        """Why this function may not be captured, or None."""
        reason = self._against(graph_path(function), GRAPHS)
        return reason and f"its capture {reason}"

    def _against(self, *paths: str) -> str | None:
        return next((self.barred[path] for path in paths if path in self.barred), None)

    def admit(self, operator: Operator, implementation: Implementation, call: Call, kernel: Kernel) -> Kernel:
        """Return the function that the model will call for a chosen implementation. A subclass may wrap `kernel`."""
        return kernel

    def warm_up(self, function: str, build: Callable[[], Any]) -> Any:
        """Call `build`, which makes one bucket of a graphed function and runs it once."""
        return build()

    def capture(self, function: str, record: Callable[[], None], graphs: int) -> None:
        """Call `record`, which captures that number of `graphs` for `function`."""
        record()
