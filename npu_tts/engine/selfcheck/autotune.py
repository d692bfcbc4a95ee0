"""Times the implementations of each operator at each shape that a model gives it, and picks the fastest."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from npu_tts.engine.selfcheck.attention import paged_shape
from npu_tts.graph.timer import MARGIN, Timer
from npu_tts.ops.contract import Kernel
from npu_tts.ops.policy import AUTOTUNE, EVERY_SHAPE, FastPathPolicy, Matmul
from npu_tts.ops.site import Site, shape_key

Args = tuple[Any, ...]


class Autotuner(FastPathPolicy):
    """Notes the calls of each warm-up, and times them before the capture. Its results are in `picks`.

    An operator's inputs have just been written, so it is timed on the same ones again and again. But each layer has its
    own KV cache and weights. So attention is timed over its layers from an empty L2 cache, and matmuls are timed in the
    order of a whole step.
    """

    timer: Timer | None = None  # with none, nothing is timed
    times_weights = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.picks = {key: dict(picked) for key, picked in self.picks.items()}
        self.hot_function = ""  # the first that is graphed, which is the one that runs most often
        self.weights_changed = False  # if so, this engine is not the one that the picks describe
        self.is_challenger = False  # of the implementation that is being built
        self.matmuls: dict[Hashable, list[tuple[Matmul, torch.Size]]] = {}  # each step of the hot function, by site
        self._listening = False
        self._calls: dict[tuple[Site, str], list[Args]] = defaultdict(list)
        self._step: dict[str, list[tuple[Matmul, torch.Size]]] = defaultdict(list)
        self._winners: dict[Hashable, str] = {}  # sites with the same sizes share them

    def guard(self, doing: str) -> AbstractContextManager[None]:
        """Surrounds each timing."""
        return nullcontext()

    def has_spare_graph(self) -> bool:
        return True

    @property
    def tunes(self) -> bool:
        return self.timer is not None and AUTOTUNE not in self.barred

    def select(self, site: Site) -> Kernel:
        if not (self.tunes and site.challengers):
            return super().select(site)
        picked = self.picks.setdefault(site.key, {})
        for name in {*picked.values()}:
            self._build(site, name)

        def listened(*args: Any) -> Any:
            if (shape := shape_key(args)) not in picked and self._listening:
                calls = self._calls[site, shape]
                if not calls or paged_shape(site.operator, args):
                    calls.append(args)
            return site.kernels.get(picked.get(shape, ""), site.kernel)(*args)

        return listened

    def watch_matmul(self, matmul: Matmul) -> Kernel:
        def listened(x: Tensor, *rest: Any) -> Tensor:
            if self._listening:
                self._step[matmul.site].append((matmul, x.shape))
            return matmul.kernel(x, *rest)

        return listened if self.tunes else matmul.kernel

    def warm_up(self, function: str, build: Callable[[], Any]) -> Any:
        self.hot_function = self.hot_function or function
        with self._listen():
            bucket = build()
        for site, step in self._step.items() if function == self.hot_function else ():
            self.matmuls[site, tuple(shape for _, shape in step)] = step
        self._step.clear()
        return bucket

    def before_captures(self, function: str) -> None:
        if function == self.hot_function and self.times_weights and self.timer and self.has_spare_graph():
            steps = defaultdict(list)
            for step in self.matmuls.values():
                steps[step[0][0].site].append([call for call in step if call[0].challenger])
            for site, each in steps.items():
                if each[0] and each[0][0][0].key not in self.picks:
                    with self.guard(f"timing the weights of {site}"), suppress(torch.OutOfMemoryError):
                        self._time_weights(self.timer, each)

    @contextmanager
    def _listen(self) -> Iterator[None]:
        self._listening = True
        try:
            yield
        finally:
            self._listening = False

    def after_warm_up(self) -> None:
        while self._calls:
            (site, shape), calls = self._calls.popitem()
            if not (self.timer and self.has_spare_graph()):
                continue
            if (same := (site.operator.name, repr(site.call), shape)) not in self._winners:
                with self.guard(f"timing {site.operator.name} at the shape {tuple(calls[0][0].shape)}"):
                    self._winners[same] = self._fastest(self.timer, site, calls)
            self.picks[site.key][shape] = winner = self._winners[same]
            if winner != site.first and (kernel := self._build(site, winner)):
                with self._listen():  # if it is made of parts, each of those is timed next
                    for args in calls:
                        kernel(*args)

    def _build(self, site: Site, name: str) -> Kernel | None:
        before, self.is_challenger = self.is_challenger, True
        try:
            return site.build(name)
        finally:
            self.is_challenger = before

    def _fastest(self, timer: Timer, site: Site, calls: list[Args]) -> str:
        cold = bool(paged_shape(site.operator, calls[0]))
        timed = calls[: timer.calls] if cold else calls * timer.calls

        def run(kernel: Kernel) -> None:
            for args in timed:
                kernel(*args)

        best, holder = site.first, site.kernel
        for name in site.challengers:
            if kernel := self._build(site, name):
                with suppress(torch.OutOfMemoryError):  # a reference may need far more than the model has left
                    kernel(*timed[0])
                    if timer.beats(partial(run, kernel), partial(run, holder), cold):
                        best, holder = name, kernel
        return best

    def _time_weights(self, timer: Timer, steps: list[list[tuple[Matmul, torch.Size]]]) -> None:
        """A weight has one layout for all batch sizes, so the other must win on average and lose clearly at none."""
        first = steps[0][0][0]
        challenger = cache(lambda matmul: matmul.challenger())
        ratios = {}
        for step in steps:
            inputs = {shape: first.zeros(shape) for _, shape in step}
            now, other = (
                [partial(of(matmul), inputs[shape]) for matmul, shape in step] for of in (_as_it_is, challenger)
            )
            _call_each(other)
            ratios[str(step[0][1][0])] = max(
                timer.time(partial(_call_each, other)) / timer.time(partial(_call_each, now))
                for _ in range(timer.tries)
            )
        picks = {rows: first.challenger_name if ratio < 1 - MARGIN else first.name for rows, ratio in ratios.items()}
        if first.replaceable:
            wins = statistics.geometric_mean(ratios.values()) < 1 - MARGIN and max(ratios.values()) < 1 + MARGIN
            picks = {EVERY_SHAPE: first.challenger_name if wins else first.name}
            self.weights_changed |= wins
        self.picks[first.key] = picks


def _as_it_is(matmul: Matmul) -> Kernel:
    return lambda x: matmul.kernel(x, *matmul.arguments)


def _call_each(calls: list[Any]) -> None:
    for call in calls:
        call()
