"""Version 3's estimator: F5-TTS's diffusion transformer, with causal convolutions for its positions."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts import ops
from npu_tts.layers.flow_cache import SITE, CachedAttention, FlowTables, FlowView, remembered
from npu_tts.layers.linear import Linear
from npu_tts.models.checkpoint import Read, pair
from npu_tts.models.cosyvoice import times as flow_times
from npu_tts.models.cosyvoice.config import MELS, Dit
from npu_tts.models.cosyvoice.tensors import POSITION_GROUPS, POSITION_TAPS, TIME_FEATURES
from npu_tts.models.flow import FlowRoom
from npu_tts.ops import Target

_EPS = 1e-6
_INPUT_ORDER = [0, 2, 3, 1]  # it was trained on the mel, the clip, the content and the speaker. The clip is last here


def table_widths(config: Dit) -> list[int]:
    """In the order in which the layers take them."""
    return [config.dim] * 2 + [config.heads * config.dim_head] * 2 * config.depth


def _linear(target: Target, read: Read, name: str) -> Linear:
    weight, bias = pair(read, name)
    return Linear(target, SITE, weight, several=True, bias=bias)


class _Block:
    def __init__(self, target: Target, config: Dit, read: Read, name: str, tables: FlowTables) -> None:
        qkv, bias = map(torch.stack, zip(*(pair(read, f"{name}attn.to_{each}") for each in "qkv"), strict=True))
        out = _linear(target, read, f"{name}attn.to_out.0")
        self._attend = CachedAttention(target, tables, config.heads, qkv, out, bias)
        self._up, self._down = (_linear(target, read, f"{name}ff.ff.{each}") for each in ("0.0", "2"))
        self._norm = target.choose(ops.PRE_LAYER_NORM, SITE, width=config.dim)

    def __call__(
        self, x: Tensor, residual: Tensor, rows: Tensor, view: FlowView, rotate: Callable[[Tensor], object]
    ) -> tuple[Tensor, Tensor]:
        """`rows` are the shift, the gain and the gate of the attention, and then those of the MLP."""
        x, residual = self._norm(x, residual, rows[1], rows[0], _EPS)
        x, residual = self._norm(self._attend(x, view, rotate).mul_(rows[2]), residual, rows[4], rows[3], _EPS)
        return self._down(F.gelu(self._up(x), approximate="tanh")).mul_(rows[5]), residual


class DitEstimator:
    """Its norms take their gains from the time alone. So they are a table, and a step reads no matrix for them."""

    span = POSITION_TAPS - 1

    def __init__(self, target: Target, config: Dit, read: Read, room: FlowRoom, times: Tensor) -> None:
        self.tables = tables = room.estimator_tables(target, table_widths(config))
        weight, bias = pair(read, "input_embed.proj")
        weight = weight.unflatten(1, (-1, MELS))[:, _INPUT_ORDER].flatten(1)
        self._embed, self._project = (
            Linear(target, SITE, weight, several=True, bias=bias),
            _linear(target, read, "proj_out"),
        )
        convs = (pair(read, f"input_embed.conv_pos_embed.conv{each}.0") for each in (1, 2))
        self._convs = [(remembered(target, tables.take()), target.put(w), target.put(b)) for w, b in convs]
        names = [f"transformer_blocks.{number}." for number in range(config.depth)]
        self._blocks = [_Block(target, config, read, name, tables) for name in names]
        self._last_norm = target.choose(ops.ADD_LAYER_NORM, SITE, width=config.dim)

        time = F.silu(F.linear(flow_times.features(times, TIME_FEATURES), *pair(read, "time_embed.time_mlp.0")))
        time = F.silu(F.linear(time, *pair(read, "time_embed.time_mlp.2")))
        layers = [*(f"{name}attn_norm.linear" for name in names), "norm_out.linear"]
        rows = torch.cat([F.linear(time, *pair(read, name)) for name in layers], 1).unflatten(1, (-1, config.dim))
        rows[:, [*range(1, 6 * config.depth, 3), -2]] += 1  # a scale becomes a gain
        self._rows = target.put(rows)

        angles = torch.outer(torch.arange(room.buckets.capacity).float(), read("rotary_embed.inv_freq"))
        self._cos, self._sin = (target.put(each.repeat_interleave(2, 1)) for each in (angles.cos(), angles.sin()))
        self._turn = target.put(torch.block_diag(*[torch.tensor([[0.0, 1.0], [-1.0, 0.0]])] * angles.shape[1]))

    def __call__(self, x: Tensor, step: Tensor, frames: Tensor, view: FlowView) -> Tensor:
        def rotate(qk: Tensor) -> None:
            """The reference rotates before it splits the heads, so only the first head has positions."""
            first = qk[:, :, 0].contiguous()
            qk[:, :, 0].copy_((first * cos).addcmul_(first @ self._turn, sin))

        assert view.attention.cells is not None
        cos, sin = (table.index_select(0, frames.flatten()) for table in (self._cos, self._sin))
        x = residual = self._embed(x)
        for read, weight, bias in self._convs:
            window = read(x, view.attention.cells, view.window).mT
            x = F.mish(F.conv1d(window, weight, bias, groups=POSITION_GROUPS)).mT.contiguous()
        rows = self._rows.index_select(0, step)[0]
        for block, own in zip(self._blocks, rows.split(6), strict=False):
            x, residual = block(x, residual, own, view, rotate)
        return self._project(self._last_norm(x, residual, rows[-2], rows[-1], _EPS))
