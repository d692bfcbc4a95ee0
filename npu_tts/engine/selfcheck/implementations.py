"""The trials of an operator's fast implementation: on its examples, and at each shape that the model gives it."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_tts.engine.selfcheck.journal import Disagreement
from npu_tts.graph import Graphed, GraphPool
from npu_tts.ops.compare import distance
from npu_tts.ops.contract import Call, Kernel, Operator
from npu_tts.ops.triton.runners import precise

_ALLOWED = 2  # tolerances. An implementation may round more than once

Outcome = tuple[Any, list[Any]]  # a call's result, and the arguments that it writes


class Error(NamedTuple):
    """How far an implementation was from its reference and how far it may be, in tolerances."""

    value: float
    limit: float
    where: str


def require(errors: Iterable[Error]) -> None:
    for error in errors:
        if not error.value <= error.limit:
            raise Disagreement(f"was {error.value:.3g} tolerances from its reference {error.where}")


def shapes_of(args: Sequence[Any]) -> tuple[Hashable, ...]:
    """Without what an implementation keeps in a dict for its later calls."""
    leaves = tree_leaves(args, is_leaf=lambda node: isinstance(node, dict))
    return tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves if not isinstance(leaf, dict))


def _outcome(operator: Operator, kernel: Kernel, args: Sequence[Any]) -> Outcome:
    return kernel(*args), [args[index] for index in operator.writes]


def _on_copies(operator: Operator, kernel: Kernel, args: Sequence[Any]) -> Outcome:
    own = [tree_map_only(Tensor, Tensor.clone, arg) if i in operator.writes else arg for i, arg in enumerate(args)]
    return _outcome(operator, kernel, own)


def on_examples(operator: Operator, call: Call, kernel: Kernel, device: torch.device, graph: bool) -> Iterator[Error]:
    """Against float64 on the host. With `graph` the first is also replayed, so that a kernel which cannot be captured
    does not take the graphs of a whole frame with it.
    """
    for index, args in enumerate(operator.calls(call)):
        there = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), args)

        def run(there: Any = there) -> Any:
            return _outcome(operator, kernel, tree_map_only(Tensor, Tensor.clone, there))

        want = _on_copies(operator, lambda *args: precise(operator, args), args)
        yield Error(distance(run(), want), _ALLOWED, "on an example")
        if graph and not index:
            yield Error(distance(Graphed(run, [()], pool=GraphPool(device))(), want), _ALLOWED, "in a replay")


def _apart(got: Outcome, want: Outcome, before: list[Any]) -> float:
    """Of a written argument, only the rows that either call changed count. The rest of a cache would dilute them."""
    worst = distance(got[0], want[0], near_ties=True)
    for ours, theirs, old in zip(*map(tree_leaves, (got[1], want[1], before)), strict=True):
        if isinstance(old, Tensor):
            ours, theirs = ours.cpu(), theirs.cpu()
            changed = ((ours != old) | (theirs != old)).any(-1)
            worst = max(worst, distance(ours[changed], theirs[changed]))
    return worst


def in_place(operator: Operator, kernel: Kernel, args: Sequence[Any]) -> tuple[Any, Error]:
    """One of the model's own calls, against the reference in fp32 on the device. Returns the call's result too.

    Trained weights can be ill-conditioned, so a kernel may be twice as far off as the plain one that would replace it.
    """
    first, *rest = args
    before = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), [args[i] for i in operator.writes])
    want = _on_copies(operator, operator.reference, (first.float() if first.is_floating_point() else first, *rest))
    plain = _apart(_on_copies(operator, operator.reference, args), want, before)
    got = _outcome(operator, kernel, args)
    return got[0], Error(_apart(got, want, before), max(_ALLOWED, 2 * plain), f"at the shape {tuple(first.shape)}")
