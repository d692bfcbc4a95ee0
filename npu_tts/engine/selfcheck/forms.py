"""The trials of an operator's fast form: on its examples, and at each shape that the model gives it."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_tts.engine.selfcheck.journal import Disagreement
from npu_tts.graph import Graphed, GraphPool
from npu_tts.ops.compare import distance
from npu_tts.ops.contract import Call, Form, Kernel, Operator
from npu_tts.ops.triton.runners import precise

_ALLOWED = 2  # tolerances. A form may round more than once


def shapes_of(args: Sequence[Any]) -> tuple[Hashable, ...]:
    return tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in tree_leaves(args))


def _outcome(operator: Operator, kernel: Kernel, args: Sequence[Any]) -> tuple[Any, list[Any]]:
    return kernel(*args), [args[index] for index in operator.writes]


def _on_copies(operator: Operator, kernel: Kernel, args: Sequence[Any]) -> tuple[Any, list[Any]]:
    own = [tree_map_only(Tensor, Tensor.clone, arg) if i in operator.writes else arg for i, arg in enumerate(args)]
    return _outcome(operator, kernel, own)


def _require(error: float, allowed: float, where: str) -> None:
    if error > allowed:
        raise Disagreement(f"was {error:.3g} tolerances from its reference {where}")


def try_examples(operator: Operator, form: Form, call: Call, kernel: Kernel, device: torch.device, graph: bool) -> None:
    """Against float64 on the host. With `graph` the first is also replayed, so that a form which cannot be captured
    does not take the graphs of a whole frame with it.
    """
    for index, args in enumerate(operator.calls(call)):
        there = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), args)

        def run(there: Any = there) -> Any:
            return _outcome(operator, kernel, tree_map_only(Tensor, Tensor.clone, there))

        want = _on_copies(operator, lambda *args: precise(operator, args), args)
        _require(distance(run(), want), _ALLOWED, "on an example")
        if graph and form.in_graphs and not index:
            _require(distance(Graphed(run, [()], pool=GraphPool(device))(), want), _ALLOWED, "in a replay")


def try_in_place(operator: Operator, kernel: Kernel, args: Sequence[Any]) -> Any:
    """One of the model's own calls, against the reference in fp32 on the device. Returns the call's result.

    Trained weights can be ill-conditioned, so a form may be twice as far off as the plain one that would replace it.
    """
    first, *rest = args
    want = _on_copies(operator, operator.reference, (first.float() if first.is_floating_point() else first, *rest))
    plain = distance(_on_copies(operator, operator.reference, args), want, near_ties=True)
    got = _outcome(operator, kernel, args)
    _require(distance(got, want, near_ties=True), max(_ALLOWED, 2 * plain), f"at the shape {tuple(first.shape)}")
    return got[0]
