"""The one way to compare a kernel with the reference of its operator.

The self-check, `npu-tts verify`, `npu_tts.optimize`, the trial run at load and the tests all call `try_kernel`.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from npu_tts.ops.contract import Call, Kernel, Operator

# The relative RMS error that a kernel may have. All errors here are counted in this unit, so the limit is 1.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
LIMIT = 1
LIMIT_BETWEEN_TWO = 2 * LIMIT  # for two results that are both rounded, since each may be wrong by the limit
_PIECE = 1 << 22  # the number of elements that are converted to float64 at a time

Replay = Callable[[Callable[[], Any]], Any]  # captures a function in a graph, replays it, and returns its result
_Outcome = tuple[Any, list[Any]]  # the result of a call, and the arguments that the call writes


class Trial(NamedTuple):
    """How far a kernel was from its reference and how far it may be, in tolerances."""

    error: float
    limit: float
    where: str
    result: Any  # what the kernel returned

    @property
    def passed(self) -> bool:
        return self.error <= self.limit

    def __str__(self) -> str:
        return f"was {self.error:.3g} tolerances from its reference {self.where}"


def try_kernel(
    operator: Operator,
    kernel: Kernel,
    args: Sequence[Any],
    where: str = "",
    *,
    example: bool = False,
    replay: Kernel | None = None,
    measure: Callable[[Any, Any], float] | None = None,
) -> Trial:
    """Call `kernel` on `args`, and compare its result and the arguments that it writes with `precise`.

    The inputs of a real model can be ill-conditioned. So unless `args` is an `example`, the kernel may also be twice as
    far off as the reference is in the same dtype, and some sampled ids may differ. `replay` is the same kernel in a
    graph, and must pass too. `measure` replaces `distance` for the result.
    """
    before = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), [args[i] for i in operator.writes])
    want = _call_on_copies(operator, partial(precise, operator), args)

    def error(got: _Outcome) -> float:
        of_result = measure(got[0], want[0]) if measure else distance(got[0], want[0], near_ties=not example)
        return max([of_result, *_errors_of_writes(got[1], want[1], before)])

    limit = LIMIT if example else max(LIMIT, 2 * error(_call_on_copies(operator, operator.reference, args)))
    replayed = error(_call_on_copies(operator, replay, args)) if replay else 0.0
    got = _call(operator, kernel, args)
    where = where or f"at the shape {tuple(args[0].shape)}"
    trial = Trial(error(got), limit, where, got[0])
    if trial.passed and not replayed <= limit:
        return Trial(replayed, limit, f"in a replay {where}", got[0])
    return trial


def try_examples(
    operator: Operator, kernel: Kernel, call: Call, device: torch.device, replay: Replay | None = None
) -> Iterator[Trial]:
    """Try `kernel` on each example of its operator. The reference runs on the host, and all arguments are compared."""
    for index, args in enumerate(operator.calls(call)):
        all_args = replace(operator, writes=tuple(i for i in range(len(args)) if i not in operator.overwrites))
        eager = partial(_run_on_device, kernel, device, lambda step: step())
        graphed = partial(_run_on_device, kernel, device, replay) if replay and not index else None
        yield try_kernel(all_args, eager, args, "on an example", example=True, replay=graphed)


def precise(operator: Operator, first: Tensor, *rest: Any) -> Any:
    """Run the reference with its first argument in float64. An NPU has no float64, so there it uses float32."""
    if first.is_floating_point():
        first = first.float() if first.device.type == "npu" else first.double()
    return operator.reference(first, *rest)


def shapes_of(args: Sequence[Any]) -> tuple[Hashable, ...]:
    """The shapes of a call's tensors, and its other arguments. A dict is left out, since a kernel caches in it."""
    leaves = tree_leaves(args, is_leaf=lambda node: isinstance(node, dict))
    return tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in leaves if not isinstance(leaf, dict))


def _run_on_device(kernel: Kernel, device: torch.device, run: Replay, *args: Any) -> Any:
    """Run `kernel` on copies of the host tensors in `args`, and copy back what it leaves in them."""
    on_device = tree_map_only(Tensor, lambda tensor: tensor.to(device), args)

    def step() -> Any:
        copies = tree_map_only(Tensor, Tensor.clone, on_device)
        return kernel(*copies), _tensors(copies)

    result, left = run(step)
    for tensor, values in zip(_tensors(args), left, strict=True):
        tensor.copy_(values.cpu())
    return result


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def _call(operator: Operator, kernel: Kernel, args: Sequence[Any]) -> _Outcome:
    return kernel(*args), [args[index] for index in operator.writes]


def _call_on_copies(operator: Operator, kernel: Kernel, args: Sequence[Any]) -> _Outcome:
    changed = operator.writes + operator.overwrites
    copies = [tree_map_only(Tensor, Tensor.clone, arg) if i in changed else arg for i, arg in enumerate(args)]
    return _call(operator, kernel, copies)


def _errors_of_writes(got: list[Any], want: list[Any], before: list[Any]) -> Iterator[float]:
    """Only the rows that one of the two calls changed count. The rest of a large cache would hide a wrong row."""
    for ours, theirs, old in zip(*map(_tensors, (got, want, before)), strict=True):
        ours, theirs = ours.cpu(), theirs.cpu()
        changed = ((ours != old) | (theirs != old)).any(-1)
        yield distance(ours[changed], theirs[changed])


def distance(got: Any, want: Any, near_ties: bool = False) -> float:
    """The largest error over two nests of tensors, in tolerances. Ids must be equal, and NaN in the same places.

    With `near_ties`, one id or a quarter of the ids may differ, because the last bit of a logit can decide a draw.
    """
    pairs = zip(tree_leaves(got), tree_leaves(want), strict=True)
    return max((_distance(a.cpu(), b.cpu(), near_ties) for a, b in pairs if isinstance(a, Tensor)), default=0.0)


def _distance(ours: Tensor, theirs: Tensor, near_ties: bool) -> float:
    if ours.shape != theirs.shape:
        return math.inf
    if torch.equal(ours, theirs):
        return 0.0
    if not ours.is_floating_point():
        return 0.0 if near_ties and (ours != theirs).sum() <= max(1, ours.numel() // 4) else math.inf
    error = size = 0.0
    for a, b in zip(ours.flatten().split(_PIECE), theirs.flatten().split(_PIECE), strict=True):
        if torch.equal(a, b):  # most of a KV cache is equal, and it would only make the error look smaller
            continue
        b = b.double()
        if not math.isfinite(squares := _sum_of_squares(a - b)):
            if not torch.equal(a.isfinite(), b.isfinite()):
                return math.inf
            b = b.nan_to_num(0, 0, 0)
            squares = _sum_of_squares(a.nan_to_num(0, 0, 0) - b)
        error, size = error + squares, size + _sum_of_squares(b)
    return math.sqrt(error / size) / TOLERANCE[ours.dtype] if size else math.inf if error else 0.0


def _sum_of_squares(x: Tensor) -> float:
    return x.dot(x).item()
