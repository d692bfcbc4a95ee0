"""Checks each fast implementation alone. In half precision, the rounding of a whole step hides a small error."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from npu_tts.engine.selfcheck import attention
from npu_tts.ops.compare import Trial, shapes_of, try_examples, try_kernel
from npu_tts.ops.contract import Call, Implementation, Kernel, Operator
from npu_tts.ops.policy import FastPathPolicy, implementation_path
from npu_tts.verify.measures import Measure, Outcome


@dataclass
class Use:
    """One implementation at one set of sizes, with the arguments of its first call at each shape."""

    operator: Operator
    call: Call
    kernel: Kernel
    calls: dict[Hashable, tuple[Any, ...]] = field(default_factory=dict)

    def note(self, args: tuple[Any, ...]) -> None:
        first, *rest = args
        shapes = attention.paged_shape(self.operator, args) or shapes_of(args)
        self.calls.setdefault(shapes, (first.to("meta") if first.is_floating_point() else first, *rest))

    def trials(self, device: torch.device) -> Iterator[Trial]:
        """A warm-up runs on zeros. So the first argument of each call is replaced by values from an example."""
        yield from try_examples(self.operator, self.kernel, self.call, device)
        generator, example = torch.Generator().manual_seed(0), self.operator.calls(self.call)[0][0]
        for first, *rest in self.calls.values():
            if first.is_meta:
                values = example.take(torch.randint(example.numel(), first.shape, generator=generator))
                first = values.to(first.dtype).to(device)
            if attention.paged_shape(self.operator, (first, *rest)):
                keys, values, view = rest
                yield from attention.over_all_keys(self.kernel, first, keys, values, view, graph=False)
            yield try_kernel(self.operator, self.kernel, (first, *rest))


class Recorder(FastPathPolicy):
    """Records which implementations an engine uses, and how its warm-ups call them."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.uses: dict[str, dict[str, Use]] = defaultdict(dict)  # by path, then by sizes
        self._buckets: list[Any] = []
        self._recording = False

    def admit(self, operator: Operator, implementation: Implementation, call: Call, kernel: Kernel) -> Kernel:
        use = self.uses[implementation_path(operator, implementation)].setdefault(
            repr(call), Use(operator, call, kernel)
        )

        def noted(*args: Any) -> Any:
            result = kernel(*args)
            # Two correct samplers may break a tie differently, so the measure `picks` checks those instead.
            if self._recording and getattr(result, "dtype", None) != torch.long:
                use.note(args)
            return result

        return noted

    def warm_up(self, function: str, build: Callable[[], Any]) -> Any:
        self._buckets.append(self._recording_calls(build))
        return self._buckets[-1]

    def _recording_calls(self, run: Callable[[], Any]) -> Any:
        self._recording = True
        try:
            return run()
        finally:
            self._recording = False

    @torch.inference_mode()
    def judge(self, path: str, device: torch.device) -> Outcome:
        """Try one implementation. This writes to the engine's caches, so no request may be running."""
        while device.type == "cpu" and self._buckets:  # a CPU does no warm-ups at load
            self._recording_calls(self._buckets.pop().eager)
        outcome = Outcome()
        for use in self.uses[path].values():
            for trial in use.trials(device):
                outcome.add({"tolerances": Measure(trial.error, trial.limit, trial.where)})
        return outcome
