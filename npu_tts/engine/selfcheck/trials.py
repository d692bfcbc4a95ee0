"""Runs in the self-check's child process. It builds the engine, tries every fast path, and stops at the first fault."""

import gc
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch

from npu_tts.engine.device import open_target
from npu_tts.engine.selfcheck import attention, compiled, graphs
from npu_tts.engine.selfcheck.autotune import Autotuner
from npu_tts.engine.selfcheck.journal import COMPILING, UNKNOWN, Disagreement, Journal
from npu_tts.engine.spec import EngineSpec
from npu_tts.graph import Graphed, GraphPool, static_kernels
from npu_tts.graph.timer import Timer
from npu_tts.layers.kv_cache import Placement, placements
from npu_tts.layers.linear import try_matmul
from npu_tts.ops.compare import Trial, shapes_of, try_examples, try_kernel
from npu_tts.ops.contract import Call, Implementation, Kernel, Operator
from npu_tts.ops.policy import AUTOTUNE, GRAPHS, FastPathPolicy, challenger_path, graph_path, implementation_path


def require(trials: Iterable[Trial]) -> None:
    for trial in trials:
        if not trial.passed:
            raise Disagreement(str(trial))


class TrialPolicy(Autotuner):
    """Tries each fast path that the engine asks for. `known` holds the paths that have already failed."""

    def __init__(self, known: FastPathPolicy, journal: Journal) -> None:
        super().__init__(known.barred, known.graph_limit, checked=True, picks=known.picks, compiled=known.compiled)
        self._journal = journal
        self._tried: set[Hashable] = set()
        self._buckets: list[tuple[str, Any, graphs.State, list[Placement]]] = []
        self._paged_calls: list[tuple[str, Kernel, tuple[Any, ...]]] = []  # those of the current warm-up
        self._on_noise = False  # results count only on noise: a warm-up runs on zeros, where every kernel is right

    @torch.inference_mode()
    def examine(self, spec: EngineSpec) -> dict[str, Any]:
        """Returns the fields of the journal's last line."""
        target = open_target(spec.options, self)
        self._device = device = target.device
        self._journal.wait = torch.get_device_module(device).synchronize
        self._journal.write(path=UNKNOWN, doing="loading the model")
        self._most_graphs = GraphPool(device, policy=self).limit if spec.options.graphs else 0
        if self._most_graphs:
            with self._trial_with_graphs(GRAPHS, "capturing a sum"):
                graphs.try_any_graph(device)
            self.timer = Timer(device) if spec.options.autotune else None
        engine = spec.build(target)
        if self.weights_changed:
            return {"outcome": "again", "picks": self.picks}
        # Graphs are checked after all captures, because a later capture could corrupt the memory of an earlier graph.
        self._on_noise, generator = True, torch.Generator().manual_seed(0)
        with self._journal.trial(UNKNOWN, "filling the KV caches"):
            for cache in dict.fromkeys(place.cache for *_, places in self._buckets for place in places):
                attention.fill([half for layer in cache.layers for half in layer], generator)
        for function, bucket, state, places in self._buckets:
            state.randomize(generator)
            state.use_last_positions(places)
            self._try_bucket(function, bucket, state)
        step_us = 0.0 if compiled.obstacle(spec.options) else self._step_time()
        del engine
        uses_triton = any(isinstance(key, tuple) and str(key[0]).endswith(":triton") for key in self._tried)
        found = {"picks": self.picks, "function": self.hot_function, "step_us": step_us, "uses_triton": uses_triton}
        return {"outcome": "passed", **found}

    def guard(self, doing: str) -> AbstractContextManager[None]:
        return self._journal.trial(AUTOTUNE, doing)

    def has_spare_graph(self) -> bool:
        return self._journal.entry.graphs < self._most_graphs

    def admit(self, operator: Operator, implementation: Implementation, call: Call, kernel: Kernel) -> Kernel:
        path = implementation_path(operator, implementation)
        path = challenger_path(path) if self.is_challenger else path
        if self._is_new(path, repr(call)):
            with self._trial_with_graphs(path, "running its examples"):
                # Without this replay, a kernel that cannot be captured would switch off the graphs of a whole frame.
                replay = self._replay if self._most_graphs and implementation.in_graphs else None
                require(try_examples(operator, kernel, call, self._device, replay))

        def watched(*args: Any) -> Any:
            """A warm-up has already had the shapes of each capture, so this never synchronises during a capture."""
            if not self._is_new(path, self._on_noise, shapes_of(args)):
                return kernel(*args)
            if (shape := attention.paged_shape(operator, args)) and self._is_new(path, shape):
                self._paged_calls.append((path, kernel, args))
            with self._journal.trial(path, f"running at the shape {tuple(args[0].shape)}"):
                if not self._on_noise:
                    return kernel(*args)
                trial = try_kernel(operator, kernel, args)
                require([trial])
                return trial.result

        return watched

    def warm_up(self, function: str, build: Callable[[], Any]) -> Any:
        with self._journal.trial(UNKNOWN, f"warming up {function}"), graphs.State() as state, placements() as places:
            bucket = super().warm_up(function, build)
        self._buckets.append((function, bucket, state, places))
        return bucket

    def after_warm_up(self) -> None:
        super().after_warm_up()
        while self._paged_calls:  # do this before the function's captures, which may use up the device's graphs
            path, kernel, (q, keys, values, view) = self._paged_calls.pop()
            with self._trial_with_graphs(path, f"attending to {view.length} keys"):
                require(attention.over_all_keys(kernel, q, keys, values, view, self.has_spare_graph()))

    def before_captures(self, function: str) -> None:
        super().before_captures(function)
        if not self.compiled or function != self.compiled.function:
            return

        def run() -> None:
            for name, bucket, *_ in self._buckets:
                if name == function:
                    bucket.eager()

        with self._journal.trial(COMPILING, "being compiled"):
            static_kernels.compile_into(Path(self.compiled.folder), run, self.compiled.super_kernels)
        with self._journal.trial(UNKNOWN, f"running {function} on static kernels"):
            static_kernels.select(self.compiled.folder)
            run()
            calls = (call for step in self.matmuls.values() for call in step if call[0].replaceable)
            require(try_matmul(*call) for call in calls if self._is_new(call[1], call[0].arguments[0].shape))

    def _step_time(self) -> float:
        hot = [bucket for function, bucket, *_ in self._buckets if function == self.hot_function and bucket.captured]
        if not (hot and self.timer and self.tunes):
            return 0
        with self.guard(f"timing {self.hot_function}"):
            return statistics.geometric_mean(self.timer.replays(bucket.replay) for bucket in hot)

    def capture(self, function: str, record: Callable[[], None], graphs: int) -> None:
        with self._journal.trial(graph_path(function), "being captured"):
            record()
        self._journal.write(graphs=self._journal.entry.graphs + graphs)

    def _try_bucket(self, function: str, bucket: Any, state: graphs.State) -> None:
        def eager() -> Any:
            with self._journal.trial(UNKNOWN, f"running {function} eagerly"):
                return state.after(bucket.eager)

        if not bucket.captured:
            eager()
            return
        with self._journal.trial(graph_path(function), "being replayed"):
            # Replay first, so that it cannot read what the eager step cached. Some faults show only in a second replay.
            first, want, second = state.after(bucket.replay), eager(), state.after(bucket.replay)
            graphs.require_agreement([first, second], want, eager)

    @contextmanager
    def _trial_with_graphs(self, path: str, doing: str) -> Iterator[None]:
        """Frees the trial's own graphs at its end. Each holds a stream, and the model's graphs need those."""
        with self._journal.trial(path, doing):
            yield
        gc.collect()  # a graph and its function refer to each other

    def _replay(self, step: Callable[[], Any]) -> Any:
        return Graphed(step, [()], pool=GraphPool(self._device))()

    def _is_new(self, *key: Hashable) -> bool:
        new = key not in self._tried
        self._tried.add(key)
        return new
