"""Captures a function at start-up, for a fixed set of shapes."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from npu_tts.errors import InputError
from npu_tts.graph.pool import GraphPool
from npu_tts.graph.stages import StageGraphs, stages_of
from npu_tts.graph.transfer import Upload, start_download, wait


def _signature(args: Sequence[Any]) -> tuple[Hashable, ...]:
    return tuple((tuple(a.shape), a.dtype, a.device.type) if isinstance(a, Tensor) else a for a in args)


class _Bucket:
    """The fixed inputs of one signature, and its graph if it has one."""

    def __init__(self, function: Callable[..., Any], example: Sequence[Any], pool: GraphPool) -> None:
        self._function = function
        self._graph: Any = None
        self._inputs = list(example)
        tensors = [i for i, arg in enumerate(example) if isinstance(arg, Tensor)]
        self._uploaded = [i for i in tensors if example[i].device.type != pool.device.type]
        self._copied = [i for i in tensors if i not in self._uploaded]
        self._upload = Upload([example[i] for i in self._uploaded], pool.device)
        for i, fixed in zip(self._uploaded, self._upload.tensors, strict=True):
            self._inputs[i] = fixed
        for i in self._copied:
            self._inputs[i] = torch.empty_like(example[i], memory_format=torch.contiguous_format)
        self._fill(example)
        # This warm-up also loads kernels and fills lazy tables, which a capture may not do. A CPU needs neither.
        stages = [] if pool.device.type == "cpu" else stages_of(self.eager)
        self._by_stage = pool.stage_graphs and bool(stages)
        self.graphs = len(stages) if self._by_stage else 1

    def capture(self, pool: GraphPool, name: str) -> None:
        if self._by_stage:
            self._graph = StageGraphs(pool, self.eager)
            self._outputs = self._graph.outputs
        else:
            self._graph, self._outputs = pool.capture(self.eager, name)

    def run(self, args: Sequence[Any]) -> Any:
        """The outputs are valid only until the next run of any graph in the pool."""
        self._fill(args)
        return self.replay() if self.captured else self.eager()

    @property
    def captured(self) -> bool:
        return self._graph is not None

    def replay(self) -> Any:
        self._graph.replay()
        return self._outputs

    def eager(self) -> Any:
        return self._function(*self._inputs)

    def _fill(self, args: Sequence[Any]) -> None:
        if self._uploaded:
            self._upload.send([args[i] for i in self._uploaded])
        for i in self._copied:
            self._inputs[i].copy_(args[i])


class Graphed:
    """Runs `function` as one graph replay for each call.

    Each of `examples` is a tuple of arguments and gets a graph now; nothing is captured later. Tensors are matched by
    shape, dtype and device type, and other arguments by value. Host tensors are moved to the device in one copy. Except
    on a CPU, the function first runs once on each example, with its side effects. It must not read values back to the
    host. If the pool has too few graphs left, calls run eagerly and `pool.grants` says why.

    Outputs are copies, so they are safe to keep.
    """

    @torch.inference_mode()
    def __init__(
        self,
        function: Callable[..., Any],
        examples: Iterable[Sequence[Any]],
        *,
        pool: GraphPool | None = None,
        name: str | None = None,
    ) -> None:
        examples = list(examples)
        if not examples or not all(isinstance(example, tuple | list) for example in examples):
            raise InputError("Graphed needs a list of examples, each a tuple of arguments: Graphed(f, [(x, y)]).")
        devices = [arg.device for arg in examples[0] if isinstance(arg, Tensor) and not arg.is_cpu]
        self.pool = pool or GraphPool(devices[0] if devices else "cpu")
        self.name = name or getattr(function, "__name__", type(function).__name__)
        distinct = {_signature(example): example for example in examples}
        self._buckets: dict[Hashable, _Bucket] = {}
        with self.pool.timing("warm_up"):
            for key, example in distinct.items():
                self._buckets[key] = self.pool.policy.warm_up(self.name, partial(_Bucket, function, example, self.pool))
                self.pool.policy.after_warm_up()
        if self.pool.grant(self.name, sum(bucket.graphs for bucket in self._buckets.values())):
            self.pool.policy.before_captures(self.name)
            with self.pool.timing("capture"):
                for bucket in self._buckets.values():
                    self.pool.policy.capture(self.name, partial(bucket.capture, self.pool, self.name), bucket.graphs)

    @torch.inference_mode()
    def __call__(self, *args: Any) -> Any:
        return tree_map_only(Tensor, Tensor.clone, self._run(args))

    def fetch(self, *args: Any) -> Any:
        """Call, then bring the output tensors to the host with one wait."""
        outputs = self.start_fetch(*args)
        wait(self.pool.device)
        return outputs

    @torch.inference_mode()
    def start_fetch(self, *args: Any) -> Any:
        """The same without the wait. The outputs are valid once the caller has waited for the device."""
        outputs, structure = tree_flatten(self._run(args))
        return tree_unflatten(start_download(outputs), structure)

    def _run(self, args: Sequence[Any]) -> Any:
        bucket = self._buckets.get(_signature(args))
        if bucket is None:
            raise InputError(
                f"{self.name} was not captured for {_signature(args)}. Pad the call to one of its "
                f"{len(self._buckets)} examples, or add an example."
            )
        return bucket.run(args)
