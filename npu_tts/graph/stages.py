"""Captures one graph for each stage. A replay runs no Python, so a profiler cannot see stages within one graph."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from npu_tts.graph.pool import GraphPool
from npu_tts.tracing.ranges import STAGE_PREFIX, stage, watching


class _Boundaries:
    """Calls `cut` wherever the outermost stage changes.

    Work between two stages belongs to the earlier one, and work before the first stage belongs to that stage. So a part
    is empty only if its stage is empty.
    """

    def __init__(self, cut: Callable[[], None] = lambda: None) -> None:
        self.names: list[str] = []
        self._cut, self._depth = cut, 0

    @contextmanager
    def __call__(self, label: str) -> Iterator[None]:
        name = label.removeprefix(STAGE_PREFIX)
        if not self._depth and name != label and [name] != self.names[-1:]:
            if self.names:
                self._cut()
            self.names.append(name)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1


def stages_of(run: Callable[[], object]) -> list[str]:
    """Call `run`, and name the parts that `StageGraphs` would cut it into."""
    with watching(boundaries := _Boundaries(), alone=True):
        run()
    return boundaries.names


class StageGraphs:
    """Replaces the single graph of `run`. The parts share one memory pool, so each can read the earlier results."""

    def __init__(self, pool: GraphPool, run: Callable[[], Any]) -> None:
        graphs: list[Any] = []
        with ExitStack() as capture:

            def begin() -> None:
                capture.close()
                graphs.append(capture.enter_context(pool.capturing()))

            begin()
            with watching(boundaries := _Boundaries(begin), alone=True):
                self.outputs = run()
        self._parts = list(zip(boundaries.names, graphs, strict=True))

    def replay(self) -> None:
        for name, graph in self._parts:
            with stage(name):
                graph.replay()
