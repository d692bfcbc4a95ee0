"""The policy that says which fast paths may be used. A fast path is an implementation or the graphs of a function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from npu_tts.ops.contract import Call, Implementation, Kernel, Operator
from npu_tts.ops.site import Site

FUSED, GRAPHS = "fused", "graphs"  # these two paths stand for all implementations and for all graphs
AUTOTUNE = "autotune"  # the path of the timings. As a prefix, it marks an implementation that ran only to be timed
EVERY_SHAPE = "all"


def implementation_path(operator: Operator, implementation: Implementation) -> str:
    return f"{operator.name}:{implementation.name}"


def graph_path(function: str) -> str:
    return f"graph:{function}"


def challenger_path(path: str) -> str:
    return f"{AUTOTUNE}:{path}"


class Compiled(NamedTuple):
    """Kernels that CANN has compiled for the shapes of one graphed function."""

    function: str
    folder: str
    super_kernels: bool
    triton: bool  # whether our Triton kernels are used beside them

    def __str__(self) -> str:
        return f"{'super' if self.super_kernels else 'static'} kernels{' without Triton' * (not self.triton)}"


@dataclass(eq=False)
class Matmul:
    """A linear layer, and another way to store its weight. A timing compares the two."""

    site: str
    name: str  # of its layout
    kernel: Kernel
    arguments: tuple[Any, ...]  # of `kernel`, after the input
    zeros: Callable[[Any], Any]  # makes an input of a given shape
    challenger_name: str = ""
    challenger: Any = None  # makes a copy of the weight in the other layout, and returns the layer as a function
    replaceable: bool = True  # False if the challenger gives other results, so that only the user may choose it

    @property
    def key(self) -> str:
        return weights_key(self.site, self.name)


def weights_key(site: str, layout: str) -> str:
    return f"weights in {site} ({layout})"


@dataclass
class FastPathPolicy:
    """Holds the fast paths that are switched off. The self-check and verify subclass it to watch the others."""

    barred: Mapping[str, str] = field(default_factory=dict)  # the reason, for each path that is switched off
    graph_limit: int | None = None  # set if the device holds fewer graphs than the chip table says
    checked: bool = False  # whether the self-check tries every path that is not barred
    summary: str = "not run"
    fallbacks: list[str] = field(default_factory=list)  # each slower path that the user did not ask for
    picks: dict[str, dict[str, str]] = field(default_factory=dict)  # the fastest implementation, by site and shape
    compiled: Compiled | None = None
    remarks: dict[str, str] = field(default_factory=dict)  # more rows for the start-up table

    def using(self, compiled: Compiled, folder: Path) -> "FastPathPolicy":
        """This policy with `compiled`, whose own folder is in `folder`."""
        barred = {} if compiled.triton else {"triton": f"was timed slower than {compiled}"}
        placed = compiled._replace(folder=str(folder / compiled.folder))
        return replace(self, barred=barred | dict(self.barred), compiled=placed)

    def against_implementation(self, operator: Operator, implementation: Implementation) -> str | None:
        """Why this implementation may not be used, or None."""
        path = implementation_path(operator, implementation)
        reason = self._against(path, implementation.name, implementation.variant_of, operator.name, FUSED)
        if not reason and (reason := self._against(challenger_path(path))):
            self.fallbacks.append(f"{path} {reason}")  # it failed as a challenger, and now the model wants it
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

    def select(self, site: Site) -> Kernel:
        """Return the function that the model will call at `site`."""
        return site.with_picks(self.picks.get(site.key, {}))

    def watch_matmul(self, matmul: Matmul) -> Kernel:
        return matmul.kernel

    def warm_up(self, function: str, build: Callable[[], Any]) -> Any:
        """Call `build`, which makes one bucket of a graphed function and runs it once."""
        return build()

    def after_warm_up(self) -> None:
        """Called after each `warm_up`."""

    def before_captures(self, function: str) -> None:
        """Called when all the buckets of `function` have been warmed up, and it has been granted its graphs."""

    def capture(self, function: str, record: Callable[[], None], graphs: int) -> None:
        """Call `record`, which captures that number of `graphs` for `function`."""
        record()
