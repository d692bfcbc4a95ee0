"""RMSNorm over the last dimension, times `weight`, `1 + weight` or nothing."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from npu_tts import ops
from npu_tts.ops.contract import Kernel
from npu_tts.porting.derived import Derived
from npu_tts.porting.layer import LayerSwap, rows, vectors
from npu_tts.porting.probe import SHORT, Probe, agree, bare_copy, scales
from npu_tts.porting.swap import Declined

_RANKS = range(2, 9)  # that npu_rms_norm takes
_MAX_GUESSED_WIDTH = 1 << 16


class Formula(NamedTuple):
    weight: str | None
    offset: int
    eps: float
    result: torch.dtype

    def __str__(self) -> str:
        gain = f"times {'1 + ' * self.offset}{self.weight}" if self.weight else "no gain"
        return f"{gain}, eps {self.eps:g}"


class RmsNormSwap(LayerSwap):
    operator = "rms_norm"
    allowed = ("mean", "sum", "sqrt", "rsqrt", "linalg_vector_norm", "_fused_rms_norm")
    typical_calls = ("rsqrt", "sqrt", "linalg_vector_norm")
    names = r"rms_?norm\w{0,5}$"

    def inputs(self) -> list[tuple[int, ...]]:
        widths = [weight.numel() for weight in vectors(self.owner, most=1).values()]
        if not widths:
            given = [value[-1] if type(value) is tuple and value else value for value in vars(self.owner).values()]
            widths = [*(value for value in given if type(value) is int and 1 < value <= _MAX_GUESSED_WIDTH), 64]
        return [(2, SHORT, width) for width in widths]

    def match(self, probe: Probe, module: nn.Module, shape: tuple[int, ...], dtype: torch.dtype) -> Formula:
        weights = vectors(module, most=1)
        if any(weight.numel() != shape[-1] for weight in weights.values()):
            raise Declined("its weight is not as wide as its input")
        samples = []
        for scale in scales(dtype):
            x = probe.draw(*rows(shape, SHORT), dtype=dtype, scale=scale) + scale / 2  # so that centring shows
            drawn = {name: probe.draw(*weight.shape, dtype=weight.dtype) for name, weight in weights.items()}
            gain = next(iter(drawn.values()), torch.ones(1, device="cpu")).flatten().float()
            samples.append((x.float(), gain, probe.run(bare_copy(module, drawn).forward, x)))

        # nn.RMSNorm's default epsilon follows the dtype, and need not show among the constants.
        epsilons = [*probe.epsilons, torch.finfo(torch.float32).eps, 0.0]
        name, offsets = next(iter(weights), None), (0, 1) if weights else (0,)
        candidates = (Formula(name, offset, eps, samples[0][2].dtype) for eps in epsilons for offset in offsets)
        formula = probe.formula(
            candidates,
            lambda f: all(agree(got, ops.RMS_NORM.reference(x, gain + f.offset, f.eps)) for x, gain, got in samples),
            "it differs from RMSNorm",
        )
        probe.require_any_length(
            lambda n: probe.run(module.forward, probe.draw(*rows(shape, n), dtype=dtype, meta=True))
        )
        return formula

    def fast(self, formula: Formula, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Kernel:
        name, offset, eps, result = formula
        width = shape[-1]
        stored = getattr(self.owner, name).dtype if name else dtype
        # In half precision, 1 + weight would lose most of the weight's bits.
        work = dtype if stored == dtype and not offset else torch.float32
        kernel = self.choose(ops.RMS_NORM, device, work, width=width).kernel
        derived = Derived(lambda w: w.flatten().to(work) + offset) if offset or stored != work else torch.flatten
        ones = None if name else torch.ones(width, dtype=dtype, device=device)

        if name and len(shape) in _RANKS and dtype == stored == work == result and not offset:
            return lambda x: kernel(x, getattr(self.owner, name).flatten(), eps)

        def run(x: Tensor) -> Tensor:
            gain = derived(getattr(self.owner, name)) if name else ones
            if x.dim() in _RANKS:
                return kernel(x.to(work), gain, eps).to(result)
            return kernel(x.to(work).reshape(-1, width), gain, eps).to(result).view(x.shape)

        return run
