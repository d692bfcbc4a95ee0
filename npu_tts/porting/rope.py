"""Half-rotation RoPE over whole heads, in a function or method of (q, k, cos, sin) or (x, cos, sin)."""

import inspect
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_tts import ops
from npu_tts.ops.contract import FLOATS, Kernel
from npu_tts.porting.probe import SHORT, Probe, agree, bare_copy, on_host, require_no_stores, scales
from npu_tts.porting.rebinding import InnerSwap, constant
from npu_tts.porting.swap import Declined, Swap, replaced, require_inference, settings

_MISMATCH = "it differs from half-rotation RoPE over whole heads on sample input, as interleaved or partial RoPE does"


def rotated_count(function: Any) -> int:
    """The number of tensors before cos and sin, judged by the parameters' names. 0 if there are no such names."""
    try:
        names = [name for name in inspect.signature(function).parameters if name != "self"]
    except (TypeError, ValueError):
        return 0
    return next((n for n in (2, 1) if len(names) > n + 1 and "cos" in names[n] and "sin" in names[n + 1]), 0)


class Layout(NamedTuple):
    heads_first: bool  # (batch, heads, tokens, dim), else (batch, tokens, heads, dim)
    rank: int  # of the tables

    def heads(self, batch: int, tokens: int, heads: int, dim: int) -> tuple[int, ...]:
        return (batch, heads, tokens, dim) if self.heads_first else (batch, tokens, heads, dim)

    def table(self, batch: int, tokens: int, dim: int) -> tuple[int, ...]:
        return self.heads(batch, tokens, 1, dim) if self.rank == 4 else (batch, tokens, dim)[-self.rank :]

    def turned(self, x: Tensor) -> Tensor:
        """Convert to or from the operator's layout."""
        return x.transpose(1, 2) if self.heads_first else x

    def fitted(self, heads: Sequence[Tensor], tables: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]] | None:
        """Return views in the operator's layout, or None if the shapes do not have this layout."""
        turned = [self.turned(x) for x in heads]
        batch, tokens, _, dim = turned[0].shape
        fits = self.table(batch, tokens, dim), self.table(1, tokens, dim)
        if turned[-1].shape[:2] != (batch, tokens) or any(table.shape not in fits for table in tables):
            return None
        return turned, [table.reshape(-1, tokens, 1, dim).expand(batch, -1, -1, -1) for table in tables]


def _copies(heads: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Copy q and k, because Ascend's kernel overwrites them. For one token, a single launch makes both copies."""
    q, k = heads
    if q.shape[:2] == (1, 1) and q.dtype == dtype:
        return list(torch.cat(heads, 2).split_with_sizes([q.shape[2], k.shape[2]], 2))
    return [x.new_empty(x.shape, dtype=dtype).copy_(x) for x in heads]


def _best_reason(reasons: list[str]) -> Declined:
    """Choose the most useful reason. A function fails in every layout but its own, so such a failure says nothing."""
    return Declined(next((why for why in reasons if why != _MISMATCH and not why.startswith("it fails")), _MISMATCH))


class _Rope(Swap):
    operator = "rope"

    def function(self, probed: bool = False) -> Kernel:
        raise NotImplementedError

    def recognise(self) -> str:
        """Try the usual calls. A function that needs more arguments is declined."""
        function, reasons = self.function(), []
        require_no_stores(function)
        count, dim = rotated_count(function), getattr(self.owner, "head_dim", 64)
        try:
            inspect.signature(function).bind(*[None] * (count + 2))
        except TypeError:
            raise Declined("it takes more than queries, keys and their tables") from None
        for rank, width in itertools.product((3, 2, 4), dict.fromkeys((dim if type(dim) is int else 64, 64))):
            try:
                self._layouts([torch.float32] * (count + 2), rank, width, (), {})
            except Declined as why:
                reasons.append(str(why))
            else:
                return "half rotation"
        raise _best_reason(reasons)

    def _layouts(
        self, dtypes: list[torch.dtype], rank: int, dim: int, extra: tuple[Any, ...], named: dict[str, Any]
    ) -> dict[Layout, torch.dtype]:
        """The layouts in which the function is this operator, with its result's dtype."""
        found, reasons = {}, []
        for layout in (Layout(True, rank), Layout(False, rank)):
            try:
                with on_host():
                    found[layout] = self._confirm(layout, dtypes, dim, extra, named)
            except Declined as why:
                reasons.append(str(why))
        if not found:
            raise _best_reason(reasons)
        return found

    def _confirm(
        self, layout: Layout, dtypes: list[torch.dtype], dim: int, extra: tuple[Any, ...], named: dict[str, Any]
    ) -> torch.dtype:
        probe, count, function = Probe("roll"), len(dtypes) - 2, self.function(probed=True)

        def sample(tokens: int, scale: float = 1.0, meta: bool = False) -> tuple[list[Tensor], Any]:
            heads = [
                probe.draw(*layout.heads(2, tokens, n, dim), dtype=dtypes[0], scale=scale, meta=meta) for n in (6, 3)
            ]
            tables = [probe.draw(*layout.table(2, tokens, dim), dtype=dtype, meta=meta) for dtype in dtypes[-2:]]
            return heads[:count] + tables, probe.run(function, *heads[:count], *tables, *extra, **named)

        for scale in scales(*dtypes)[::2]:
            tensors, got = sample(SHORT, scale)
            fitted = layout.fitted([x.float() for x in tensors[:count]], tensors[count:])
            assert fitted
            heads, tables = fitted
            want = tuple(map(layout.turned, ops.ROPE.reference(heads[0], heads[-1], *tables)))
            want = tuple(x.to(dtypes[0]) for x in want)
            if not agree(got, want if count == 2 else want[0]) or (count == 2 and got[0].dtype != got[1].dtype):
                raise Declined(_MISMATCH)
        probe.require_smooth()
        probe.require_any_length(lambda tokens: sample(tokens, meta=True))
        return got[0].dtype

    def kind_of_call(self, *args: Any, **kwargs: Any) -> Hashable:
        tensors = list(itertools.takewhile(lambda arg: isinstance(arg, Tensor), args[:4]))
        if len(tensors) < 3:
            raise Declined("its tensors are not passed by position")
        require_inference(tensors[0], tensors[1:])
        kinds = [(tensor.dtype, tensor.dim(), tensor.shape[-1:]) for tensor in tensors]
        extra = [*map(constant, args[len(tensors) :]), *[(name, constant(value)) for name, value in kwargs.items()]]
        return tensors[0].device, *kinds, *extra

    def plan(self, *args: Any, **kwargs: Any) -> Kernel:
        count = rotated_count(self.function())
        tensors, extra = args[: count + 2], tuple(map(constant, args[count + 2 :]))
        if not count or len(tensors) < count + 2 or any(getattr(x, "dtype", None) not in FLOATS for x in tensors):
            raise Declined("it is not given its tensors by position")
        q, k, cos = tensors[0], tensors[count - 1], tensors[count]
        dim, dtypes = q.shape[-1], [tensor.dtype for tensor in tensors]
        if any(x.shape[-1:] != (dim,) for x in tensors) or dim % 2:
            raise Declined("its tables are not as wide as a head, as in partial RoPE")
        if q.dim() != 4 or k.dim() != 4 or q.dtype != k.dtype or cos.dim() not in (2, 3, 4):
            raise Declined("q and k are not of four dimensions and one dtype")
        layouts = self._layouts(dtypes, cos.dim(), dim, extra, {name: constant(v) for name, v in kwargs.items()})
        work = torch.promote_types(q.dtype, cos.dtype)
        kernel = self.choose(ops.ROPE, q.device, work, head_dim=dim).kernel

        def run(*args: Any, **kwargs: Any) -> Any:
            for layout, result in layouts.items():
                if fitted := layout.fitted(args[:count], args[count : count + 2]):
                    return _rotate(kernel, layout, args[:count], *fitted, work, result)
            raise Declined("its tables do not have one row for each token")

        return run


def _rotate(
    kernel: Kernel,
    layout: Layout,
    given: Sequence[Tensor],
    heads: list[Tensor],
    tables: list[Tensor],
    work: torch.dtype,
    result: torch.dtype,
) -> Any:
    if len(heads) == 1:  # the operator needs both q and k, so one head of q is also passed as k
        heads.append(heads[0][:, :, :1])
    if kernel is not ops.ROPE.reference:
        heads, tables = _copies(heads, work), [table.to(work).contiguous() for table in tables]
    rotated = [layout.turned(x).to(result) for x in kernel(*heads, *tables)[: len(given)]]
    # A contiguous input must give a contiguous result, because the caller may call `view` on it.
    rotated = [new.contiguous() if old.is_contiguous() else new for new, old in zip(rotated, given, strict=True)]
    return tuple(rotated) if len(given) == 2 else rotated[0]


class RopeFunctionSwap(_Rope, InnerSwap):
    def function(self, probed: bool = False) -> Kernel:
        return self.original

    def own(self, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)

    def recognise(self) -> str:
        self.require_rebindable()
        return f"{super().recognise()}, for {self.symbol} in {self.name}"

    def kind_of_call(self, *args: Any, **kwargs: Any) -> Hashable:
        return self.original, super().kind_of_call(*args, **kwargs)


class RopeMethodSwap(_Rope):
    def function(self, probed: bool = False) -> Kernel:
        return self.method(bare_copy(self.owner) if probed else self.owner)

    def recognise(self) -> str:
        if replaced(self.owner, self.name):
            raise Declined(f"something else has replaced its {self.name}")
        return f"{super().recognise()}, for {self.name}"

    def kind_of_call(self, *args: Any, **kwargs: Any) -> Hashable:
        return settings(self.owner), super().kind_of_call(*args, **kwargs)
