"""Swaps SwiGLU. The module may have gate and up layers, one merged layer, or neither. A down layer is optional."""

from collections import Counter
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from npu_tts import ops
from npu_tts.ops.contract import Kernel
from npu_tts.porting import merging
from npu_tts.porting.layer import LayerSwap, require_no_hooks, rows
from npu_tts.porting.probe import SHORT, Probe, agree, bare_copy, scales, tensors_of
from npu_tts.porting.swap import Declined, require_inference


class Formula(NamedTuple):
    entries: tuple[str, ...]  # the layers that take the input, the gate first
    down: str | None

    def __str__(self) -> str:
        if len(self.entries) == 2:
            return f"{' and '.join(self.entries)} as one matmul"
        return f"on the halves of {self.entries[0] if self.entries else 'its input'}"


def _is_linear(module: nn.Module | None) -> bool:
    """Quantised layers and LoRA's count too."""
    return module is not None and "out_features" in vars(module)


def _projections(module: nn.Module) -> dict[str, Any]:
    return {name: child for name, child in module._modules.items() if _is_linear(child)}


def tied_weights(model: nn.Module) -> set[int]:
    """The addresses of the linear weights that serve in several places."""
    layers = [layer for module in model.modules() for layer in _projections(module).values()]
    weights = [tensors_of(layer).get("weight") for layer in layers]
    uses = Counter(weight.data_ptr() for weight in weights if type(weight) is nn.Parameter)
    return {address for address, count in uses.items() if address and count > 1}


def _run_on_samples(
    probe: Probe, module: nn.Module, x: Tensor, scale: float
) -> tuple[Any, dict[str, Any], dict[str, Tensor]]:
    """Run a copy whose projections return samples. Return its result, and each projection's input and output."""
    copied_module, taken, given = bare_copy(module), {}, {}
    for name, layer in _projections(copied_module).items():
        given[name] = probe.draw(*x.shape[:-1], layer.out_features, dtype=x.dtype, scale=scale, meta=x.is_meta)

        def tap(input: Tensor, name: str = name) -> Tensor:
            if name in taken:
                raise Declined(f"it calls {name} twice")
            taken[name] = input
            return given[name].clone()

        vars(layer)["forward"] = tap
    return probe.run(copied_module.forward, x), taken, given


def _follows(formula: Formula, x: Tensor, got: Any, taken: dict[str, Any], given: dict[str, Tensor]) -> bool:
    gate_up = torch.cat([given[name] for name in formula.entries] or [x], -1)
    if gate_up.shape[-1] % 2 or len({given[name].shape for name in formula.entries}) > 1 or len(taken) != len(given):
        return False
    product = ops.SWIGLU.reference(gate_up)
    pairs = [(taken[name], x) for name in formula.entries]
    pairs += [(taken[formula.down], product), (got, given[formula.down])] if formula.down else [(got, product)]
    return all(agree(theirs, ours) and theirs.dtype == ours.dtype for theirs, ours in pairs)


class SwigluSwap(LayerSwap):
    operator = "swiglu"
    allowed = ("silu", "sigmoid")
    typical_calls = ()
    names = r"glu|mlp$|feed_?forward$|ffn$"

    def __init__(self, owner: nn.Module, name: str = "forward", tied: Collection[int] = ()) -> None:
        super().__init__(owner, name)
        self._tied = tied

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        """The parameters that may have been merged, in either order."""
        layers = [layer for layer in _projections(self.owner).values() if type(layer) is nn.Linear]
        pairs = [(tensors_of(a), tensors_of(b)) for a in layers for b in layers if a is not b]
        return [(a[name], b[name]) for a, b in pairs for name in a.keys() & b.keys()]

    def bypassed(self) -> list[nn.Module]:
        children = [child for child in self.owner._modules.values() if child is not None]
        return [inner for child in children if not _is_linear(child) for inner in child.modules()]

    def inputs(self) -> list[tuple[int, ...]]:
        projections = _projections(self.owner).values()
        if len(projections) > 3 or any(tensors_of(module) for module in (self.owner, *self.bypassed())):
            raise Declined("it has other weights than those of up to three linear layers")
        widths = [getattr(layer, "in_features", 64) for layer in projections] or [64]
        return [(2, SHORT, width) for width in dict.fromkeys(widths)]

    def match(self, probe: Probe, module: nn.Module, shape: tuple[int, ...], dtype: torch.dtype) -> Formula:
        self.inputs()
        samples = []
        for scale in scales(dtype):
            x = probe.draw(*rows(shape, SHORT), dtype=dtype, scale=scale)
            samples.append((x, *_run_on_samples(probe, module, x, scale)))
            order = tuple(samples[0][2])
            splits = [(order, None), (order[:-1], order[-1])] if order else [((), None)]
            formulas = [Formula(names[::step], down) for names, down in splits if len(names) < 3 for step in (1, -1)]
            if not (formulas := [f for f in formulas if all(_follows(f, *sample) for sample in samples)]):
                raise Declined("it differs from SwiGLU, with the gate first, on sample input")
        probe.require_smooth()
        probe.require_any_length(
            lambda n: _run_on_samples(probe, module, probe.draw(*rows(shape, n), dtype=dtype, meta=True), 1)
        )
        if len(formulas[0].entries) == 2:
            layers = self._mergeable(*formulas[0].entries)
            if any(layer["weight"].data_ptr() in self._tied for layer in layers):
                raise Declined("its weights are tied to another layer's, so they cannot be merged")
        return formulas[0]

    def _mergeable(self, *names: str) -> list[dict[str, Any]]:
        """The parameters of the gate and of the up layer."""
        layers = [self.owner._modules[name] for name in names]
        if not all(type(layer) is nn.Linear and layer._parameters.keys() == {"weight", "bias"} for layer in layers):
            raise Declined(f"{' and '.join(names)} are not both plain nn.Linear")
        gate, up = layers[0]._parameters, layers[1]._parameters
        first, second = gate["weight"], up["weight"]
        if first is second or first.shape != second.shape or first.dtype != second.dtype:
            raise Declined(f"{' and '.join(names)} are not two weights of one shape and dtype")
        if (gate["bias"] is None) != (up["bias"] is None):
            raise Declined(f"only one of {' and '.join(names)} has a bias")
        return [gate, up]

    def _merged(self, *names: str) -> list[Tensor]:
        gate, up = self._mergeable(*names)
        return [merging.joined(gate[name], up[name]) for name in ("weight", "bias") if gate[name] is not None]

    def fast(self, formula: Formula, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Kernel:
        entries, down = formula
        width = sum(self.owner._modules[name].out_features for name in entries) or shape[-1]
        kernel = self.choose(ops.SWIGLU, device, dtype, width=width).kernel
        if len(entries) == 2:
            self._merged(*entries)

        def run(x: Tensor) -> Tensor:
            layers = self.owner._modules
            if len(entries) == 2:
                for name in entries:
                    require_no_hooks(layers[name])
                x = F.linear(x, *self._merged(*entries))
            elif entries:
                x = layers[entries[0]](x)
            # A projection that we only call may return another dtype, or a tensor that needs gradients.
            x = kernel(x) if x.dtype == dtype and not x.requires_grad else ops.SWIGLU.reference(x)
            return layers[down](x) if down else x

        return run

    def kind_of_call(self, *args: Any, **kwargs: Any) -> Hashable:
        kind, layers = super().kind_of_call(*args, **kwargs), _projections(self.owner)
        (x,) = *args, *kwargs.values()
        plain = [layer for layer in layers.values() if type(layer) is nn.Linear]
        require_inference(x, [tensor for layer in plain for tensor in tensors_of(layer).values()])
        return kind, *[(name, type(layer), layer.out_features) for name, layer in layers.items()]

    def attach(self) -> None:
        self._tied = ()  # a move would give these addresses to other weights
        super().attach()
        self.owner._register_state_dict_hook(merging.save_apart)

    def detach(self) -> None:
        super().detach()
        if self.owner is not None:
            hooks = self.owner._state_dict_hooks
            for key in [key for key, hook in hooks.items() if hook is merging.save_apart]:
                del hooks[key]
            for pair in self._pairs():
                merging.separate(*pair)
