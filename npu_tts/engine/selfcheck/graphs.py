"""Checks a graph. From the same state, a replay must give the same outputs and the same new state as an eager step."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_tts.engine.selfcheck.journal import Disagreement
from npu_tts.graph import Graphed, GraphPool
from npu_tts.layers.kv_cache import Placement
from npu_tts.ops.compare import LIMIT_BETWEEN_TWO, distance

_NOISE = 0.3


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class State(TorchDispatchMode):
    """The tensors that a step writes but did not create. Run the step inside this context to find them.

    A slice of a larger tensor is left out, because that is a layer of a KV cache, which is too large to copy. Only the
    new keys and values of the last layer are compared. They depend on all earlier layers.
    """

    def __init__(self) -> None:
        super().__init__()
        self._made: set[int] = set()
        self._written: dict[int, Tensor] = {}
        self._values: list[Tensor] = []
        self._cells: list[tuple[Tensor, Tensor | None]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        given = {_address(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        for parameter, arg in zip(op._schema.arguments, args, strict=False):
            if isinstance(arg, Tensor) and parameter.alias_info and parameter.alias_info.is_write:
                whole = arg.nbytes == arg.untyped_storage().nbytes()
                if whole and not arg.is_cpu and _address(arg) not in self._made:
                    self._written[_address(arg)] = arg
        result = op(*args, **kwargs or {})
        self._made |= {_address(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor)} - given
        return result

    def randomize(self, generator: torch.Generator) -> None:
        """Draw the state from which `after` starts. It is noise, so rows differ and no value is that of the capture."""
        self._values = [
            _NOISE * torch.randn(t.shape, generator=generator).to(t.dtype) if t.is_floating_point() else t.cpu()
            for t in self._written.values()
        ]

    def use_last_positions(self, placements: Iterable[Placement]) -> None:
        """Give the step's first row the last positions of its bucket, and spread the other rows over the rest."""
        for cache, positions, end, view in placements:
            cache.prepare_trial(end)
            batch, tokens = positions.shape
            starts = (end - tokens) * torch.arange(batch, 0, -1) // batch
            if all(stride or size == 1 for stride, size in zip(positions.stride(), positions.shape, strict=True)):
                positions.copy_(starts[:, None] + torch.arange(tokens))
            self._cells += [(half.flatten(0, 1), view().cells) for half in cache.layers[-1]]

    def after(self, step: Callable[[], Any]) -> Any:
        """Run the step from that state. Return its outputs and the new state, on the host."""
        for tensor, value in zip(self._written.values(), self._values, strict=True):
            tensor.copy_(value)
        outputs = step()
        new = [half.index_select(0, cells) for half, cells in self._cells if cells is not None]
        return tree_map_only(Tensor, Tensor.cpu, (outputs, [*self._written.values()], new))


def require_agreement(replays: list[Any], eager: Any, eager_again: Callable[[], Any]) -> None:
    """A card may sum in another order each time. Then a replay may differ about as much as two eager steps do."""
    error = max(distance(replay, eager) for replay in replays)
    if error > LIMIT_BETWEEN_TWO and all(error > 4 * distance(eager_again(), eager) for _ in range(3)):
        raise Disagreement(f"replayed {error:.3g} tolerances from its eager step")


def try_any_graph(device: torch.device) -> None:
    """Capture and replay a trivial function. If this fails, the cause is in no operator and no model."""
    x = torch.arange(64.0)
    got = Graphed(lambda x: x * 2 + 1, [(torch.zeros(64),)], pool=GraphPool(device))(x)
    require_agreement([got], x * 2 + 1, lambda: x * 2 + 1)
