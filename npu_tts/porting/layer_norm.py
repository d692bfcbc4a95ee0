"""A residual sum and the LayerNorm that takes it. `add_norm_edit` finds the two in a method's source."""

import itertools
import re
from collections.abc import Hashable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from npu_tts import ops
from npu_tts.ops.contract import Kernel
from npu_tts.porting import rewriting
from npu_tts.porting.add_norm_edit import SYMBOL, AddNormEdit
from npu_tts.porting.layer import Unrelated, require_no_hooks, rows, vectors
from npu_tts.porting.probe import SHORT, Probe, agree, bare_copy, on_host, require_no_stores, scales, tensors_of
from npu_tts.porting.rebinding import InnerSwap
from npu_tts.porting.swap import Declined, NothingToGain, require_inference, settings

_CALLS = ("native_layer_norm", "mean", "sum", "var", "sqrt", "rsqrt")
_MAX_RANK = 8  # that npu_add_layer_norm takes


class Formula(NamedTuple):
    gain: str | None
    bias: str | None
    eps: float


def norms_called(module: nn.Module, code: CodeType) -> tuple[str, ...]:
    """The children that may be a LayerNorm, of those that the code names."""
    return tuple(
        name
        for name, child in module._modules.items()
        if name in code.co_names
        and any(re.search("layer_?norm", kind.__name__, re.IGNORECASE) for kind in type(child).__mro__)
    )


_matched: dict[Hashable, Formula] = {}


def _match(norm: nn.Module, shape: tuple[int, ...], dtype: torch.dtype) -> Formula:
    """A model has dozens of torch's own norms with the same settings, and one probe confirms them all."""
    if type(norm) is not nn.LayerNorm:
        return _probe(norm, shape, dtype)
    key = type(norm).forward, settings(norm), norm.normalized_shape, *tensors_of(norm), len(shape), shape[-1], dtype
    if key not in _matched:
        _matched[key] = _probe(norm, shape, dtype)
    return _matched[key]


def _probe(norm: nn.Module, shape: tuple[int, ...], dtype: torch.dtype) -> Formula:
    """Run a copy of the norm on samples of this rank, width and dtype."""
    require_no_stores(type(norm).forward)
    weights, probe, width = vectors(norm, most=2), Probe(*_CALLS), shape[-1]
    if any(weight.shape != (width,) for weight in weights.values()):
        raise Declined("its norm's weights are not as wide as its input")
    samples = []
    with on_host():
        for scale in scales(dtype):
            x = probe.draw(*rows(shape, SHORT), dtype=dtype, scale=scale) + scale / 2
            drawn: dict[Any, Tensor] = {name: probe.draw(width, dtype=dtype) for name in weights}
            got = probe.run(bare_copy(norm, drawn).forward, x)
            samples.append((x.float(), drawn, got))
        ones, zeros = torch.ones(width), torch.zeros(width)

        def fits(formula: Formula) -> bool:
            gain, bias, eps = formula
            return all(
                agree(got, ops.ADD_LAYER_NORM.reference(x, zeros, drawn.get(gain, ones), drawn.get(bias, zeros), eps))
                and got.dtype == dtype
                for x, drawn, got in samples
            )

        names = itertools.permutations([*weights, None, None][:2])
        candidates = (Formula(gain, bias, eps) for gain, bias in names for eps in probe.epsilons)
        formula = probe.formula(candidates, fits, "its norm differs from LayerNorm over the last dimension")
        empty = bare_copy(norm, {name: probe.draw(width, dtype=dtype, meta=True) for name in weights})
        probe.require_any_length(
            lambda n: probe.run(empty.forward, probe.draw(*rows(shape, n), dtype=dtype, meta=True))
        )
    return formula


class AddLayerNormSwap(InnerSwap):
    operator = "layer_norm"

    def __init__(self, owner: Any, name: str, symbol: str = SYMBOL) -> None:
        super().__init__(owner, name, symbol)

    def edit(self, code: CodeType) -> AddNormEdit:
        return AddNormEdit(norms_called(self.owner, code))

    def recognise(self) -> str:
        code = self.function_code()
        _, names = rewriting.edited(code, (self.edit(code),))
        if not names:
            raise Unrelated
        self.require_rebindable()
        matched, reasons = [], []
        for name in names:
            norm = getattr(self.owner, name)
            sizes = [*(each.numel() for each in tensors_of(norm).values()), *getattr(norm, "normalized_shape", ()), 64]
            try:
                _match(norm, (2, SHORT, sizes[0]), torch.float32)
            except Declined as why:
                reasons.append(str(why))
            else:
                matched.append(name)
        if not matched:
            raise Declined(reasons[0])
        return f"{', '.join(matched)}, with the sum before it in {self.name}"

    def own(self, *args: Any, **kwargs: Any) -> Any:
        a, b, norm, with_sum = args
        total = a + b
        return (norm(total), total) if with_sum else norm(total)

    def kind_of_call(self, *args: Any, **kwargs: Any) -> Hashable:
        a, b, norm, with_sum = args
        if not (isinstance(a, Tensor) and isinstance(b, Tensor) and isinstance(norm, nn.Module)):
            raise NothingToGain("it adds something that is not a tensor")
        weights = tensors_of(norm).values()
        require_inference(a, (b, *weights))
        if (shape := a.shape) != b.shape or (dtype := a.dtype) is not b.dtype:
            raise NothingToGain("the two terms of its sum differ in shape or dtype")
        if with_sum and not (a.is_contiguous() and b.is_contiguous()):  # the model may rely on the sum's strides
            raise NothingToGain("the terms of its sum are not contiguous")
        require_no_hooks(norm)
        layout = [(weight.dtype, weight.shape) for weight in weights]
        return a.device, dtype, len(shape), shape[-1], with_sum, id(norm), type(norm).forward, settings(norm), *layout

    def plan(self, *args: Any, **kwargs: Any) -> Kernel:
        a, _, norm, with_sum = args
        if norm._modules or a.dim() > _MAX_RANK or any(each.dtype != a.dtype for each in tensors_of(norm).values()):
            raise Declined("its norm has layers of its own, or weights of another dtype than its input")
        gain, bias, eps = _match(norm, a.shape, a.dtype)
        width, operator = a.shape[-1], ops.PRE_LAYER_NORM if with_sum else ops.ADD_LAYER_NORM
        kernel = self.choose(operator, a.device, a.dtype, width=width).kernel
        with torch.inference_mode(False):
            ones, zeros = (None if name else a.new_full((width,), fill) for name, fill in ((gain, 1), (bias, 0)))

        def run(a: Tensor, b: Tensor, norm: nn.Module, with_sum: bool) -> Any:
            return kernel(a, b, getattr(norm, gain) if gain else ones, getattr(norm, bias) if bias else zeros, eps)

        return run
