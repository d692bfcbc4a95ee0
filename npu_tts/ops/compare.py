"""How far two results are apart, in units of their dtype's tolerance."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# Relative RMS error against the reference in float64: a few units of each dtype's rounding.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
_PIECE = 1 << 22  # elements that are widened at a time


def distance(got: Any, want: Any, near_ties: bool = False) -> float:
    """The worst over two nests of tensors, worked out on the host. Ids must be equal, and NaN in the same places.

    With `near_ties`, one id or a quarter of them may differ: the last bit of a logit can decide a draw.
    """
    pairs = zip(tree_leaves(got), tree_leaves(want), strict=True)
    return max((_apart(a.cpu(), b.cpu(), near_ties) for a, b in pairs if isinstance(a, Tensor)), default=0.0)


def _apart(ours: Tensor, theirs: Tensor, near_ties: bool) -> float:
    if ours.shape != theirs.shape:
        return math.inf
    if torch.equal(ours, theirs):
        return 0.0
    if not ours.is_floating_point():
        return 0.0 if near_ties and (ours != theirs).sum() <= max(1, ours.numel() // 4) else math.inf
    error = size = 0.0
    for a, b in zip(ours.flatten().split(_PIECE), theirs.flatten().split(_PIECE), strict=True):
        if torch.equal(a, b):  # as most of a KV cache is, which would only dilute the error
            continue
        if not torch.equal(a.isfinite(), b.isfinite()):
            return math.inf
        a, b = a.double().nan_to_num(0, 0, 0), b.double().nan_to_num(0, 0, 0)
        error, size = error + (a - b).square().sum().item(), size + b.square().sum().item()
    return math.sqrt(error / size) / TOLERANCE[ours.dtype] if size else math.inf if error else 0.0
