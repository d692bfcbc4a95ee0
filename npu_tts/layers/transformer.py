"""A pre-norm decoder stack (Llama, Qwen, MiniCPM) on merged weights and fused operators."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts import ops
from npu_tts.layers.linear import Linear
from npu_tts.ops import short_attention
from npu_tts.ops.contract import REDUCED, TRITON, Call

Shapes = dict[str, tuple[int, ...]]
Rotation = tuple[Tensor, Tensor]  # cos and sin, each (batch, tokens, 1, dim)
_STEP_TOKENS = 32  # the most in a row of a step. A call with more is a prefill, whose matmuls are never small


def biased(name: str, *shape: int, outputs: int | None = None) -> Shapes:
    """The names and shapes of the weight and the bias of a linear layer or a convolution."""
    return {f"{name}.weight": shape, f"{name}.bias": (outputs or shape[0],)}


@dataclass(frozen=True)
class StackShape:
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    theta: float
    qk_norm: bool = False
    layer_scale: bool = False
    branch_gain: float = 1.0  # muP's factor on each residual branch
    rope_factors: tuple[float, ...] = ()  # LongRoPE divides each rate by its own
    rope_gain: float = 1.0
    biased: tuple[str, ...] = ()  # the projections that have a bias, such as "self_attn.q"

    def rates(self) -> Tensor:
        """Radians per position for each pair of dimensions, in fp32."""
        rates = 1.0 / self.theta ** (torch.arange(0, self.head_dim, 2).float() / self.head_dim)
        return rates / torch.tensor(self.rope_factors) if self.rope_factors else rates

    def tensors(self, prefix: str) -> Shapes:
        """The stack's tensors in a transformers checkpoint."""
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer: Shapes = {
            "input_layernorm.weight": (self.width,),
            "self_attn.q_proj.weight": (q, self.width),
            "self_attn.k_proj.weight": (kv, self.width),
            "self_attn.v_proj.weight": (kv, self.width),
            "self_attn.o_proj.weight": (self.width, q),
            "post_attention_layernorm.weight": (self.width,),
            "mlp.gate_proj.weight": (self.ffn, self.width),
            "mlp.up_proj.weight": (self.ffn, self.width),
            "mlp.down_proj.weight": (self.width, self.ffn),
        }
        layer |= {f"{name}_proj.bias": layer[f"{name}_proj.weight"][:1] for name in self.biased}
        if self.qk_norm:
            layer |= {f"self_attn.{x}_norm.weight": (self.head_dim,) for x in "qk"}
        if self.layer_scale:
            layer |= {f"{x}_layer_scale.scale": (self.width,) for x in ("self_attn", "mlp")}
        stack = {f"{prefix}layers.{i}.{name}": shape for i in range(self.layers) for name, shape in layer.items()}
        return stack | {f"{prefix}norm.weight": (self.width,)}


def _interleaving(read: Callable[[str], Tensor], shape: StackShape) -> Callable[[str], Tensor]:
    """Reads a layer with the first query head of each group first, then the second of each group, and so on."""

    def reordered(name: str) -> Tensor:
        if not name.startswith(("self_attn.q_proj.", "self_attn.o_proj.weight")):
            return read(name)
        axis = int("o_proj" in name)
        by_group = read(name).unflatten(axis, (shape.kv_heads, -1, shape.head_dim))
        return by_group.transpose(axis, axis + 1).flatten(axis, axis + 2)

    return reordered


class _Layer:
    """One layer's weights, with QKV and gate-up merged and each branch's scale folded into its last linear.

    If it is `folded`, the second norm's gain is in the gate-up matrix, which is then a plain tensor.
    """

    def __init__(
        self,
        target: ops.Target,
        shape: StackShape,
        read: Callable[[str], Tensor],
        linear: Callable[..., Linear],
        folded: bool,
        interleaved: bool,
    ) -> None:
        read = _interleaving(read, shape) if interleaved else read

        def merged(*names: str) -> Linear:
            bias = torch.cat([read(f"{name}_proj.bias") for name in names]) if names[0] in shape.biased else None
            return linear(torch.cat([read(f"{name}_proj.weight") for name in names]), bias=bias)

        def scaled(name: str, branch: str) -> Linear:
            weight = read(f"{branch}.{name}_proj.weight")
            bias = read(f"{branch}.{name}_proj.bias") if f"{branch}.{name}" in shape.biased else None
            if not shape.layer_scale and shape.branch_gain == 1:
                return linear(weight, bias=bias)
            assert bias is None, "no model scales a branch that has a bias"
            scale = read(f"{branch}_layer_scale.scale")[:, None] if shape.layer_scale else 1.0
            return linear(weight.float() * (scale * shape.branch_gain))

        gains = None
        if shape.qk_norm:
            counts = {"q": shape.heads, "k": shape.kv_heads}
            rows = [read(f"self_attn.{x}_norm.weight").expand(count, -1) for x, count in counts.items()]
            gains = target.put(torch.cat(rows))
        self.heads = ops.Heads(shape.heads, shape.kv_heads, shape.head_dim, shape.eps, gains, interleaved)
        self.attention_gain = target.put(read("input_layernorm.weight"))
        self.qkv = merged("self_attn.q", "self_attn.k", "self_attn.v")
        self.out = scaled("o", "self_attn")
        gain = read("post_attention_layernorm.weight")
        self.mlp_gain = target.put(torch.ones_like(gain) if folded else gain)
        self.gate_up: Any
        if folded:
            self.gate_up = target.put(torch.cat([read(f"mlp.{x}_proj.weight").float() * gain for x in ("gate", "up")]))
        else:
            self.gate_up = merged("mlp.gate", "mlp.up")
        self.down = scaled("down", "mlp")


class Stack:
    """The transformer layers and the final norm. `read` returns a checkpoint's tensor, and `site` is for reports.

    A `cached` stack is causal. Any other stack attends in both directions, within each call. Give `positions` if the
    stack never attends to more than a few, and then use a `ScratchCache` as its cache. Set `reread` if it runs many
    times in one frame.
    """

    def __init__(
        self,
        target: ops.Target,
        shape: StackShape,
        read: Callable[[str], Tensor],
        prefix: str,
        site: str,
        cached: bool = True,
        positions: int | None = None,
        reread: bool = False,
    ) -> None:
        def layer(name: str) -> _Layer:
            return _Layer(target, shape, lambda part: read(name + part), linear, self._folded, interleaved)

        self.shape, linear = shape, partial(Linear, target, site, reread=reread, several=not cached)
        # Our kernel reads a plain matrix with no bias.
        plain = not (target.nz or (target.int8 and reread) or "mlp.gate" in shape.biased)
        self._folded = plain and target.fused and target.hardware in TRITON and not isinstance(target.triton, str)
        # On these chips, attention takes one head of each group at a time. With interleaved heads that needs no copy.
        interleaved = target.fused and target.hardware in REDUCED and cached and 1 < shape.kv_heads < shape.heads
        matrices = sum(math.prod(size) for size in shape.tensors("").values() if len(size) == 2)
        target.reserve(matrices * (1 if target.int8 and reread else target.dtype.itemsize))
        self._layers = [layer(f"{prefix}layers.{i}.") for i in range(shape.layers)]
        self._final_gain = target.put(read(f"{prefix}norm.weight"))

        choose = target.chooser(site)
        self._norm = choose(ops.RMS_NORM, width=shape.width)
        self._add_norm = choose(ops.ADD_RMS_NORM, width=shape.width)
        self._swiglu = choose(ops.SWIGLU, width=2 * shape.ffn)
        if self._folded:
            self._norm_swiglu = choose(ops.NORM_SWIGLU, width=shape.width, ffn=shape.ffn)
        sizes = {"heads": shape.heads, "kv_heads": shape.kv_heads, "head_dim": shape.head_dim}
        sizes |= {"normed": shape.qk_norm, "cached": cached, "interleaved": interleaved}
        if positions:
            self._attend = choose(ops.SHORT_ATTENTION, positions=positions, **sizes)
        else:
            self._attend = short_attention.parts(choose, Call(hardware=target.hardware, **sizes), paged=cached)

    def __call__(
        self,
        x: Tensor,
        rotation: Rotation | None,
        cache: Sequence[tuple[Tensor, Tensor]] = (),
        view: ops.CacheView | None = None,
    ) -> Tensor:
        """(batch, tokens, width) in and out, after the final norm. `cache` holds each layer's keys and values."""
        eps = self.shape.eps
        view = view or ops.CacheView(None, x.shape[1], None, None)
        residual = None
        for index, layer in enumerate(self._layers):
            if residual is None:
                x, residual = self._norm(x, layer.attention_gain, eps), x
            else:
                x, residual = self._add_norm(x, residual, layer.attention_gain, eps)
            x = self._attend(layer.qkv(x), layer.heads, rotation, cache[index] if cache else None, view)
            x, residual = self._widened(layer, layer.out(x), residual)
            x = layer.down(x)
        return self._add_norm(x, residual, self._final_gain, eps)[0]

    def _widened(self, layer: _Layer, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The MLP's activation, and the new residual."""
        if self._folded and x.shape[1] <= _STEP_TOKENS:
            return self._norm_swiglu(x, residual, layer.gate_up, self.shape.eps)
        x, residual = self._add_norm(x, residual, layer.mlp_gain, self.shape.eps)
        return self._swiglu(F.linear(x, layer.gate_up) if self._folded else layer.gate_up(x)), residual

    @property
    def nbytes(self) -> int:
        """The size of the matrices that one call reads."""
        return sum(w.nbytes for layer in self._layers for w in (layer.qkv, layer.out, layer.gate_up, layer.down))


class Rotary:
    """RoPE tables for `positions` positions, computed in fp32 on the host."""

    def __init__(self, target: ops.Target, shape: StackShape, positions: int) -> None:
        self._target = target
        angles = torch.outer(torch.arange(positions).float(), shape.rates()).repeat(1, 2)
        self._cos, self._sin = target.put(angles.cos() * shape.rope_gain), target.put(angles.sin() * shape.rope_gain)

    def __call__(self, positions: Tensor) -> Rotation:
        """For positions (batch, tokens) on the device."""
        return F.embedding(positions, self._cos)[:, :, None], F.embedding(positions, self._sin)[:, :, None]

    def constant(self, batch: int, start: int, tokens: int) -> Rotation:
        """For rows that always hold the same positions. Build it before capture."""
        return self(self._target.put(torch.arange(start, start + tokens).expand(batch, -1)))
