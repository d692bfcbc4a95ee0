"""Snake, x + sin(alpha x)^2 / (beta + eps), where beta may be alpha and both may be stored as logarithms."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from npu_tts import ops
from npu_tts.ops.contract import Kernel
from npu_tts.porting.derived import Derived
from npu_tts.porting.layer import LayerSwap, vectors
from npu_tts.porting.probe import SHORT, Probe, agree, bare_copy
from npu_tts.porting.swap import Declined

# The input's scale, and the weights' scale and mean. The last two make beta as small as an epsilon, on either scale.
_SAMPLES = ((1.0, 1.0, 0.0), (30.0, 0.1, 0.0), (1e3, 1e-4, 0.0), (1e4, 1.0, -9.0))


class Formula(NamedTuple):
    alpha: str
    beta: str
    logarithmic: bool
    eps: float

    def __str__(self) -> str:
        alpha, beta = (f"exp({name})" if self.logarithmic else name for name in (self.alpha, self.beta))
        return f"x + sin({alpha} x)^2 / ({beta} + {self.eps:g})"

    def constants(self, alpha: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        """The operator's frequency and gain."""
        if self.logarithmic:
            alpha, beta = alpha.exp(), beta.exp()
        return alpha.reshape(-1, 1).clone(), (beta.reshape(-1, 1) + self.eps).reciprocal()


class SnakeSwap(LayerSwap):
    operator = "snake"
    allowed = ("sin", "exp")
    typical_calls = ("sin",)
    names = "snake"

    def width(self, x: Tensor) -> int:
        if x.dim() != 3:
            raise Declined("the input is not (batch, channels, time)")
        return x.shape[1]

    def inputs(self) -> list[tuple[int, ...]]:
        if not (weights := vectors(self.owner, most=2)):
            raise Declined("it has no weights")
        return [(2, next(iter(weights.values())).numel(), SHORT)]

    def match(self, probe: Probe, module: nn.Module, shape: tuple[int, ...], dtype: torch.dtype) -> Formula:
        weights, channels = vectors(module, most=2), shape[1]
        if any(weight.dtype != dtype or weight.numel() != channels for weight in weights.values()):
            raise Declined("its weights differ from its input in dtype or channels")
        samples = []
        for scale, spread, mean in _SAMPLES if dtype is torch.float32 else _SAMPLES[:1]:
            x = probe.draw(2, channels, SHORT + (channels == SHORT), dtype=dtype, scale=scale)
            drawn = {name: probe.draw(*w.shape, dtype=dtype, scale=spread) + mean for name, w in weights.items()}
            samples.append((x, drawn, probe.run(bare_copy(module, drawn).forward, x)))

        def fits(formula: Formula) -> bool:
            return all(
                agree(got, ops.SNAKE.reference(x, *formula.constants(drawn[formula.alpha], drawn[formula.beta])))
                and got.dtype == dtype
                for x, drawn, got in samples
            )

        candidates = itertools.product(weights, weights, (False, True), [*probe.epsilons, 0.0])
        formula = probe.formula(itertools.starmap(Formula, candidates), fits, "it differs from Snake")
        probe.require_any_length(
            lambda n: probe.run(module.forward, probe.draw(2, channels, n, dtype=dtype, meta=True))
        )
        return formula

    def fast(self, formula: Formula, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Kernel:
        kernel, constants = self.choose(ops.SNAKE, device, dtype).kernel, Derived(formula.constants)
        return lambda x: kernel(x, *constants(getattr(self.owner, formula.alpha), getattr(self.owner, formula.beta)))
