"""Version 2's estimator: Matcha-TTS's U-Net, at one rate and with causal convolutions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts import ops
from npu_tts.layers import folded_biases
from npu_tts.layers.flow_cache import SITE, CachedAttention, FlowTables, FlowView, cached_conv, taps_of
from npu_tts.layers.linear import Linear, tiled_by_default
from npu_tts.models.checkpoint import Read, pair
from npu_tts.models.cosyvoice import times as flow_times
from npu_tts.models.cosyvoice.config import MELS, UNet
from npu_tts.models.cosyvoice.tensors import unet_levels
from npu_tts.models.flow import FlowRoom
from npu_tts.ops import Target

_EPS, _TAPS = 1e-5, 3


def table_widths(config: UNet) -> list[int]:
    """In the order in which the layers take them."""
    (width,), keys = config.channels, [config.num_heads * config.attention_head_dim] * 2 * config.n_blocks
    return [*(each for inputs in unet_levels(config).values() for each in (inputs, width, *keys)), *[width] * 3]


def _linear(target: Target, read: Read, name: str) -> Linear:
    weight, bias = pair(read, name)
    return Linear(target, SITE, weight.flatten(1), several=True, bias=bias)


class _ConvBlock:
    def __init__(self, target: Target, read: Read, name: str, tables: FlowTables) -> None:
        self._conv = cached_conv(target, tables.take(), *pair(read, f"{name}.block.0"))
        self._gain, self._bias = map(target.put, pair(read, f"{name}.block.2"))

    def __call__(self, x: Tensor, *places: Tensor) -> Tensor:
        return F.mish(F.layer_norm(self._conv(x, *places), self._gain.shape, self._gain, self._bias, _EPS))


class _Transformer:
    def __init__(self, target: Target, heads: int, read: Read, name: str, tables: FlowTables) -> None:
        qkv = torch.stack([read(f"{name}attn1.to_{each}.weight") for each in "qkv"])
        parts = "attn1.to_out.0", "ff.net.0.proj", "ff.net.2", "norm1", "norm3"
        (out, out_bias), (up, up_bias), (down, down_bias), *norms = (pair(read, name + each) for each in parts)
        biases: list[Tensor | None] = [out_bias, up_bias, down_bias]
        if tiled_by_default(target):
            of_values = folded_biases.into_values(qkv[2] * norms[0][0], out, out_bias)
            qkv = folded_biases.after_norm(
                qkv, 0.0 if of_values is None else F.pad(of_values[None], (0, 0, 2, 0)), *norms[0]
            )
            up, up_bias, down = folded_biases.through_gelu(up, up_bias, down, down_bias)
            up = folded_biases.after_norm(up, up_bias, *norms[1])
            norms = [(torch.ones(len(out)), torch.full([len(out)], folded_biases.SHIFT))] * 2
            biases = [out_bias if of_values is None else None, None, None]
        project, self._up, self._down = (
            Linear(target, SITE, weight, several=True, bias=bias)
            for weight, bias in zip((out, up, down), biases, strict=True)
        )
        self._attend = CachedAttention(target, tables, heads, qkv, project)
        self._gains = [[*map(target.put, each)] for each in norms]
        self._norm = target.choose(ops.PRE_LAYER_NORM, SITE, width=qkv.shape[2])

    def __call__(self, x: Tensor, residual: Tensor, view: FlowView) -> tuple[Tensor, Tensor]:
        x, residual = self._norm(x, residual, *self._gains[0], _EPS)
        x, residual = self._norm(self._attend(x, view), residual, *self._gains[1], _EPS)
        return self._down(F.gelu(self._up(x))), residual


class _Level:
    """A residual block, whose sum the first transformer block's norm takes, and then the transformer blocks."""

    def __init__(self, target: Target, config: UNet, read: Read, name: str, tables: FlowTables) -> None:
        self._first, self._second = (_ConvBlock(target, read, f"{name}0.block{each}", tables) for each in (1, 2))
        self._skip = _linear(target, read, f"{name}0.res_conv")
        names = (f"{name}1.{number}." for number in range(config.n_blocks))
        self._blocks = [_Transformer(target, config.num_heads, read, each, tables) for each in names]

    def __call__(self, x: Tensor, time: Tensor, view: FlowView, *places: Tensor) -> Tensor:
        x, residual = self._second(self._first(x, *places).add_(time), *places), self._skip(x)
        for block in self._blocks:
            x, residual = block(x, residual, view)
        return x.add_(residual)


class UNetEstimator:
    span = _TAPS - 1

    def __init__(self, target: Target, config: UNet, read: Read, room: FlowRoom, times: Tensor) -> None:
        self.tables = tables = room.estimator_tables(target, table_widths(config))
        names = unet_levels(config)
        self._levels = [_Level(target, config, read, name, tables) for name in names]
        self._down, self._up = (
            cached_conv(target, tables.take(), *pair(read, f"{x}_blocks.0.2")) for x in ("down", "up")
        )
        self._final, self._project = (
            _ConvBlock(target, read, "final_block", tables),
            _linear(target, read, "final_proj"),
        )
        time = F.silu(F.linear(flow_times.features(times, 4 * MELS), *pair(read, "time_mlp.linear_1")))
        time = F.mish(F.linear(time, *pair(read, "time_mlp.linear_2")))
        self._times = target.put(torch.stack([F.linear(time, *pair(read, f"{name}0.mlp.1")) for name in names], 1))

    def __call__(self, x: Tensor, step: Tensor, frames: Tensor, view: FlowView) -> Tensor:
        assert view.attention.cells is not None
        places, times = (
            (view.attention.cells, taps_of(view.window, x.shape[1], _TAPS)),
            self._times.index_select(0, step)[0],
        )
        skip = self._levels[0](x, times[0], view, *places)
        x = self._down(skip, *places)
        for level, time in zip(self._levels[1:-1], times[1:-1], strict=True):
            x = level(x, time, view, *places)
        x = self._levels[-1](torch.cat([x, skip], 2), times[-1], view, *places)
        return self._project(self._final(self._up(x, *places), *places))
