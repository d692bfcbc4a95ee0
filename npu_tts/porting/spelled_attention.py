"""Swaps attention that a model spells out: a matmul, a scale, masks, a softmax and a second matmul.

`attention_edit` makes the method run those statements on the stand-ins of `scores` first. So each call is matched anew,
on the functions that it really calls and the branches that it really takes.
"""

import functools
import math
import re
from types import BuiltinMethodType, CodeType, MethodType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from npu_tts import ops
from npu_tts.ops.contract import REDUCED, Kernel
from npu_tts.porting import masks, rewriting
from npu_tts.porting.attention import SDPA, by_operator
from npu_tts.porting.attention_edit import SYMBOL, attention_edit
from npu_tts.porting.implementations import capturing, choose, hardware
from npu_tts.porting.layer import Unrelated, require_no_hooks
from npu_tts.porting.rebinding import InnerSwap
from npu_tts.porting.scores import Mask, OtherStep, Product, Scores, StandIn, refuse
from npu_tts.porting.swap import PLAIN, Declined, NothingToGain, require_inference, require_no_capture
from npu_tts.porting.unasked import FlagReader, Unasked, flag_of, is_unasked

_MAX_REFUSALS = 8  # in a row. Each costs some Python, so a layer that always has another step is then left alone
_MAX_HEAD_DIM, _MAX_HEADS, _MAX_ROWS = 512, 2048, 65536  # op-plugin, ScaledDotProductAttentionKernelNpuOpApi.cpp
# These change nothing, so it does no harm if the model's own code calls them again.
_HARMLESS: set[Any] = {math.sqrt, np.sqrt, torch.finfo, len, int, float, torch.transpose}
_VIEWS = {"size", "dim", "view", "reshape", "transpose", "permute", "unsqueeze", "squeeze", "expand", "expand_as"}
_HARMLESS_METHODS = _VIEWS | {"contiguous", "flatten", "float", "bool", "to", "type_as"}


def _matmul(a: Any, b: Any) -> StandIn:
    if type(a) is Scores:
        return a.matmul(b)
    if type(a) not in PLAIN or type(b) not in PLAIN:
        refuse("a matmul")
    ours, theirs = a.shape, b.shape
    if len(ours) not in (3, 4) or theirs[:-1] != (*ours[:-2], ours[-1]) or a.dtype is not b.dtype:
        refuse("a matmul of other shapes")
    return Scores(a, b, ours[:-1] + theirs[-1:], a.dtype)


def _bmm(a: Any, b: Any) -> StandIn:
    return _matmul(a, b) if a.dim() == 3 else refuse("a matmul of other shapes")


def _equal(a: Any, b: Any) -> Any:
    """A model often makes its mask in each call, by comparing one that lasts. That one need be read only once."""
    return (
        Mask(a, zero_hides=True) if type(a) in PLAIN and isinstance(b, int | float) and b == 0 and a.dim() else a == b
    )


def _invert(a: Any) -> Any:
    return _equal(a, 0) if type(a) in PLAIN and a.dtype is torch.bool else ~a


def _on_scores(name: str) -> Kernel:
    method = getattr(Scores, name)
    return lambda scores, *args, **kwargs: method(scores, *args, **kwargs) if type(scores) is Scores else refuse(name)


_softmax, _dropout = _on_scores("softmax"), _on_scores("dropout")
_STEPS: dict[Any, Kernel] = {
    torch.matmul: _matmul,
    torch.bmm: _bmm,
    F.softmax: lambda scores, dim, *, dtype=None: _softmax(scores, dim, dtype),
    F.dropout: _dropout,
    **{getattr(torch, name): _on_scores(name) for name in ("softmax", "mul", "div", "add", "masked_fill")},
    **{function: function for function in _HARMLESS},
}
_METHODS: dict[str, Kernel] = {"matmul": _matmul, "bmm": _bmm, "eq": _equal, "logical_not": lambda a: _equal(a, 0)}
_MODULES: dict[type, Kernel] = {
    nn.Dropout: lambda module, scores: _dropout(scores, module.p, module.training),
    nn.Softmax: lambda module, scores: _softmax(scores, module.dim),
    nn.Identity: lambda module, scores: scores,
}


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)


def _four(x: Tensor, batch: int, heads: int) -> Tensor:
    shape = x.shape
    return x if shape[:-2] == (batch, heads) else x.reshape(batch, heads, shape[-2], shape[-1])


class SpelledAttentionSwap(InnerSwap):
    """The edited method calls the public methods from `ready` to `checked`."""

    operator = "attention"

    def __init__(self, owner: Any, name: str, symbol: str = SYMBOL) -> None:
        super().__init__(owner, name, symbol)
        self._audited_result: Tensor | None = None
        self._last_form: tuple[Any, ...] = ()
        self.refresh()

    def refresh(self) -> None:
        super().refresh()
        self._masks, self._weights_used, self._refusals = masks.MaskReader(), False, 0

    def edit(self, code: CodeType) -> rewriting.Edit:
        return attention_edit

    def recognise(self) -> str:
        try:
            if not rewriting.edited(self.function_code(), (attention_edit,))[1]:
                raise Declined(f"its softmax is not between two matmuls in one method; call F.{SDPA} there")
        except Declined:
            if re.search("attention|attn", type(self.owner).__name__.lower()):
                raise
            raise Unrelated from None
        self.require_rebindable()
        return f"matmul, softmax and matmul in {self.name}, for each call whose steps allow it"

    def attach(self) -> None:
        super().attach()
        if flag_of(self.owner) and not self._flag_readers():
            reader = FlagReader(self.owner, "forward")
            try:
                reader.require_unreplaced()
            except Declined:
                return  # so the weights count as asked for
            reader.attach()

    def _flag_readers(self) -> list[FlagReader]:
        swaps = getattr(vars(self.owner).get("forward"), "swaps", ()) if self.owner is not None else ()
        return [swap for swap in swaps if isinstance(swap, FlagReader)]

    def detach(self) -> None:
        for reader in self._flag_readers():
            reader.detach()
        super().detach()

    def ready(self) -> bool:
        return self._refusals < _MAX_REFUSALS and not self.off and not torch.jit.is_tracing()

    matmul, equal, invert = staticmethod(_matmul), staticmethod(_equal), staticmethod(_invert)
    refuse = staticmethod(refuse)

    @staticmethod
    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(function)
        if kind is MethodType and type(function.__self__) is Scores:
            return function(*args, **kwargs)
        if kind is BuiltinMethodType and type(function.__self__) in PLAIN:
            if function.__name__ in _HARMLESS_METHODS:
                return function(*args, **kwargs)
            if step := _METHODS.get(function.__name__):
                return step(function.__self__, *args, **kwargs)
        elif step := _STEPS.get(function):
            return step(*args, **kwargs)
        elif step := _MODULES.get(kind):
            require_no_hooks(function)
            return step(function, *args, **kwargs)
        refuse(getattr(function, "__name__", kind.__name__))

    @staticmethod
    def in_place(target: Any, operand: Any) -> Any:
        """A real tensor must not be written, because the model's own code may still have to run."""
        return operand if isinstance(target, Scores | int | float) else refuse("a write")

    def attend(self, product: Any, *kept: Any) -> tuple[Any, ...]:
        """Return the second matmul's result, and values for the variables `kept`, which the method reads later."""
        if type(product) is not Product:
            refuse("no softmax")
        scores, v = product.weights, product.values
        q, keys, shape = scores.q, scores.keys, scores.shape
        require_inference(q, (keys, v, *[mask.source for mask in scores.masks]))
        queries, length, dim = shape[-2], shape[-1], q.shape[-1]
        if v.shape != (*shape[:-2], length, dim) or not v.dtype is q.dtype is scores.dtype or not length:
            raise Declined("its values differ from its keys in shape or dtype")
        for each in kept:
            if each is not None:
                self._require_unneeded(scores, each)
        leading = (scores.masked_shape or shape)[:-2]
        batch, heads = (*leading, 1)[:2]
        if dim > _MAX_HEAD_DIM or heads > _MAX_HEADS or batch > _MAX_ROWS:
            raise Declined("it has more rows or larger heads than Ascend's attention takes")
        name, kernel = self._kernel(q.device, q.dtype, queries, dim)
        if (mask := self._masks.visible(scores.masks) if scores.masks else None) is not None:
            mask = mask[(None,) * (len(leading) + 2 - mask.dim())]
            mask = mask[:, None] if len(leading) == 1 else mask
            # Ascend's kernels do not broadcast a mask over queries or keys, or over rows if it has heads.
            mask = mask.expand(batch if mask.shape[1] > 1 else -1, -1, queries, length)
        inputs = _four(q, batch, heads), _four(keys.mT, batch, heads), _four(v, batch, heads)
        result = kernel(*inputs, mask, scores.scale).contiguous()
        if shape[:-2] != (batch, heads):
            result = result.view(*shape[:-1], dim)
        self._refusals = 0
        if (form := (name, q.device, q.dtype)) != self._last_form:
            self._last_form = form
            self.note(*form)
        if self.audited:
            self._audited_result = result
            raise NothingToGain
        return result, *[self._unasked(each, inputs, mask) if type(each) is Scores else each for each in kept]

    def _require_unneeded(self, scores: Scores, value: Any) -> None:
        """The method reads `value` later. If it is the attention weights, nobody may have asked for them."""
        if value is scores and not self._weights_used and is_unasked(self.owner):
            if capturing(scores.device):
                raise NothingToGain("it returns its attention weights, so a graph must compute them")
        elif any(isinstance(each, StandIn) for each in tree_leaves(value)):
            raise NothingToGain("its attention weights are asked for, or are used later")

    def _unasked(self, scores: Scores, inputs: tuple[Tensor, ...], mask: Tensor | None) -> Tensor:
        q, k, _ = inputs

        def compute() -> Tensor:
            self._weights_used = True
            weights = (q @ k.mT).float() * scores.scale
            weights = weights if mask is None else weights.masked_fill(~mask, -math.inf)
            return weights.softmax(-1).to(scores.dtype).view(scores.shape)

        return Unasked.of(scores, compute, [q, k])

    def give_up(self, error: Exception) -> None:
        if self._audited_result is None:
            why = error if isinstance(error, Declined) else OtherStep(type(error).__name__)
            self._refusals += isinstance(why, OtherStep)
            self.fall_back(why)

    def checked(self, result: Any) -> Any:
        """It gets the result of the model's own code."""
        ours, self._audited_result = self._audited_result, None
        return result if ours is None else self.audit(ours, result)

    def _kernel(self, device: torch.device, dtype: torch.dtype, queries: int, dim: int) -> tuple[str, Kernel]:
        key = device, dtype, queries == 1, dim
        if (plan := self._plans.get(key)) is None:
            plan = self._plans[key] = self._plan(device, dtype, queries == 1, dim)
        assert not isinstance(plan, Declined)
        return plan()

    def _plan(self, device: torch.device, dtype: torch.dtype, one_query: bool, dim: int) -> Kernel:
        """Use SDPA, except where it is unfused, and in a capture, which its kernel in torch-npu 2.10 is not for."""
        sizes = {"tokens": 1, "heads": 1, "kv_heads": 1, "head_dim": dim, "paged": False}
        on_npu, reduced = device.type == "npu", hardware(device) in REDUCED
        if on_npu:
            require_no_capture(device)
        chosen = choose(ops.ATTENTION, device, dtype, **sizes) if on_npu and one_query else None

        def kernel() -> tuple[str, Kernel]:
            if not reduced and not (on_npu and capturing(device)):
                return "SDPA", _sdpa
            if not chosen or chosen.implementation == "reference":
                where = f"on {hardware(device)}" if reduced else "in a graph"
                raise NothingToGain(f"only one query per row, in half precision, is fused {where}")
            return chosen.implementation, functools.partial(by_operator, chosen.kernel)

        return kernel
