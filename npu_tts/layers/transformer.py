"""A pre-norm decoder stack (Llama, Qwen, MiniCPM) on merged weights and fused operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts import ops

Shapes = dict[str, tuple[int, ...]]
Rotation = tuple[Tensor, Tensor]  # cos and sin, each (batch, tokens, 1, dim)


def biased(name: str, *shape: int, outputs: int | None = None) -> Shapes:
    """The tensors of a linear layer or a convolution."""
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
        if self.qk_norm:
            layer |= {f"self_attn.{x}_norm.weight": (self.head_dim,) for x in "qk"}
        if self.layer_scale:
            layer |= {f"{x}_layer_scale.scale": (self.width,) for x in ("self_attn", "mlp")}
        stack = {f"{prefix}layers.{i}.{name}": shape for i in range(self.layers) for name, shape in layer.items()}
        return stack | {f"{prefix}norm.weight": (self.width,)}


class _Layer:
    """One layer's weights, with QKV and gate-up merged and each branch's scale folded into its last linear."""

    def __init__(self, target: ops.Target, shape: StackShape, read: Callable[[str], Tensor], prefix: str) -> None:
        def merged(*names: str) -> Tensor:
            return target.put(torch.cat([read(f"{prefix}{name}.weight") for name in names]))

        def scaled(name: str, branch: str) -> Tensor:
            scale = read(f"{prefix}{branch}_layer_scale.scale")[:, None] if shape.layer_scale else 1.0
            return target.put(read(f"{prefix}{name}.weight").float() * (scale * shape.branch_gain))

        self.attention_gain = merged("input_layernorm")
        self.qkv = merged("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        self.qk_gains = (merged("self_attn.q_norm"), merged("self_attn.k_norm")) if shape.qk_norm else None
        self.out = scaled("self_attn.o_proj", "self_attn")
        self.mlp_gain = merged("post_attention_layernorm")
        self.gate_up = merged("mlp.gate_proj", "mlp.up_proj")
        self.down = scaled("mlp.down_proj", "mlp")


class Stack:
    """`read` gives a checkpoint's tensor by its name, and `site` names this stack in reports.

    A `cached` stack is causal. Any other attends both ways, within each call.
    """

    def __init__(
        self,
        target: ops.Target,
        shape: StackShape,
        read: Callable[[str], Tensor],
        prefix: str,
        site: str,
        cached: bool = True,
    ) -> None:
        self.shape = shape
        self._target = target
        self._layers = [_Layer(target, shape, read, f"{prefix}layers.{i}.") for i in range(shape.layers)]
        self._final_gain = target.put(read(f"{prefix}norm.weight"))
        self._head_orders: dict[int, Tensor] = {}

        heads = {"heads": shape.heads, "kv_heads": shape.kv_heads, "head_dim": shape.head_dim}
        self._norm = target.choose(ops.RMS_NORM, site, width=min(shape.width, shape.head_dim))
        self._add_norm = target.choose(ops.ADD_RMS_NORM, site)
        self._rope = target.choose(ops.ROPE, site, head_dim=shape.head_dim)
        self._swiglu = target.choose(ops.SWIGLU, site, width=2 * shape.ffn)
        self._attend_many = target.choose(ops.ATTENTION, f"{site} (several tokens)", None, tokens=2, **heads)
        if cached:
            self._attend_one = target.choose(ops.ATTENTION, site, None, tokens=1, **heads)
            self._write = target.choose(ops.KV_WRITE, site)

    def __call__(
        self,
        x: Tensor,
        rotation: Rotation | None,
        cache: Sequence[tuple[Tensor, Tensor]] = (),
        view: ops.CacheView | None = None,
    ) -> Tensor:
        """(batch, tokens, width) in and out, after the final norm. `cache` holds each layer's keys and values."""
        eps = self.shape.eps
        attend = self._attend_one if x.shape[1] == 1 else self._attend_many
        view = view or ops.CacheView(None, x.shape[1], None, None)
        residual = None
        for index, layer in enumerate(self._layers):
            if residual is None:
                x, residual = self._norm(x, layer.attention_gain, eps), x
            else:
                x, residual = self._add_norm(x, residual, layer.attention_gain, eps)
            q, k, v = self._split(F.linear(x, layer.qkv))
            if layer.qk_gains:
                q, k = self._norm(q, layer.qk_gains[0], eps), self._norm(k, layer.qk_gains[1], eps)
            if rotation:
                q, k = self._rope(q, k, *rotation)
            if cache:
                self._write(k.flatten(0, 1), v.flatten(0, 1), *cache[index], view.cells)
                k, v = cache[index]
            x, residual = self._add_norm(F.linear(attend(q, k, v, view), layer.out), residual, layer.mlp_gain, eps)
            x = F.linear(self._swiglu(F.linear(x, layer.gate_up)), layer.down)
        return self._add_norm(x, residual, self._final_gain, eps)[0]

    @property
    def nbytes(self) -> int:
        """Of the matrices that one call reads."""
        return sum(w.nbytes for layer in self._layers for w in (layer.qkv, layer.out, layer.gate_up, layer.down))

    def _split(self, qkv: Tensor) -> list[Tensor]:
        """Contiguous q, k and v, each (batch, tokens, heads, dim).

        With several tokens their slices are strided, and each fused kernel would copy its own. One gather that puts
        all q heads before all k and v heads replaces those three copies.
        """
        shape, count = self.shape, qkv.shape[0] * qkv.shape[1]
        sizes = [shape.heads, shape.kv_heads, shape.kv_heads]
        heads = qkv.view(-1, shape.head_dim)
        if count > 1:
            if count not in self._head_orders:
                parts = torch.arange(len(heads)).view(count, -1).split(sizes, 1)
                self._head_orders[count] = self._target.put(torch.cat([part.flatten() for part in parts]))
            heads = heads.index_select(0, self._head_orders[count])
        return [part.view(*qkv.shape[:2], -1, shape.head_dim) for part in heads.split([count * n for n in sizes])]


class Rotary:
    """RoPE tables for `positions` positions, worked out in fp32 on the host."""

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
