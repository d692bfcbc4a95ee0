"""Version 2's encoder: transformer layers with relative positions, at the tokens' rate and then at the mel's."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts import ops
from npu_tts.layers.flow_cache import SITE, FlowTables, cached_conv, remembered, taps_of
from npu_tts.layers.linear import Linear
from npu_tts.layers.streaming import after_repeats, by_phase
from npu_tts.models.checkpoint import Read, pair
from npu_tts.models.cosyvoice.config import FRAMES_A_TOKEN, Conformer
from npu_tts.models.cosyvoice.tensors import conformer_layers
from npu_tts.models.flow import FlowRoom
from npu_tts.ops import Target

SPAN = 4  # the earlier frames that the upsampling reads
_LAYER_EPS, _EPS = 1e-12, 1e-5


class _Context(NamedTuple):
    """What the layers of one rate share."""

    cells: Tensor  # (batch * queries,)
    keys: Tensor  # (batch, length): their cells
    hidden: Tensor  # (batch, 1, queries, length)
    distances: Tensor  # (batch, queries + length - 1, width): the encoding of each, from the largest to the smallest


class _Layer:
    def __init__(self, target: Target, heads: int, read: Read, name: str, tables: FlowTables) -> None:
        def linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
            return Linear(target, SITE, weight, several=True, bias=bias)

        (q, q_bias), *kv = (pair(read, f"{name}self_attn.linear_{each}") for each in "qkv")
        u, v = (read(f"{name}self_attn.pos_bias_{each}").flatten() for each in "uv")
        scale = (len(q) // heads) ** -0.5
        self._q, self._to_v = linear(q * scale, (q_bias + u) * scale), target.put((v - u) * scale)
        self._kv, self._read = linear(*map(torch.cat, zip(*kv, strict=True))), remembered(target, tables.take())
        self._distances, self._heads = linear(read(f"{name}self_attn.linear_pos.weight")), heads
        names = "self_attn.linear_out", "feed_forward.w_1", "feed_forward.w_2"
        self._out, self._up, self._down = (linear(*pair(read, name + each)) for each in names)
        self._gains = [[*map(target.put, pair(read, name + each))] for each in ("norm_mha", "norm_ff")]
        self._norm = target.choose(ops.PRE_LAYER_NORM, SITE, width=len(q))

    def __call__(self, x: Tensor, residual: Tensor, context: _Context) -> tuple[Tensor, Tensor]:
        x, residual = self._norm(x, residual, *self._gains[0], _LAYER_EPS)
        x, residual = self._norm(self._attend(x, context), residual, *self._gains[1], _LAYER_EPS)
        return self._down(F.silu(self._up(x))), residual

    def _attend(self, x: Tensor, context: _Context) -> Tensor:
        def by_head(values: Tensor) -> Tensor:
            return values.unflatten(2, (self._heads, -1)).transpose(1, 2)

        q, (keys, values) = self._q(x), self._read(self._kv(x), context.cells, context.keys).chunk(2, 2)
        scores = by_head(q) @ by_head(keys).mT
        by_distance = (by_head(q + self._to_v) @ by_head(self._distances(context.distances)).mT).contiguous()
        # Each query's keys begin one column before those of the query before it.
        strides = *by_distance.stride()[:2], by_distance.shape[3] - 1, 1
        scores += by_distance.as_strided(scores.shape, strides, x.shape[1] - 1)
        weights = scores.masked_fill_(context.hidden, -torch.inf).softmax(3)
        return self._out((weights @ by_head(values)).transpose(1, 2).flatten(2))


class UpsamplingConformer:
    """A token's values are kept at the cell of its first frame."""

    def __init__(self, target: Target, config: Conformer, read: Read, room: FlowRoom) -> None:
        width, names, self._frames = config.output_size, conformer_layers(config), room.buckets.capacity
        self.tables = tables = room.encoder_tables(target, [width, *[2 * width] * sum(map(len, names))])
        (weight, bias), (after, after_bias) = pair(read, "encoder.up_layer.conv"), pair(read, "encoder.up_embed.out.0")
        joined = after_repeats(torch.einsum("om,mik->oik", after, weight), FRAMES_A_TOKEN)
        bias = (after @ bias + after_bias).repeat(FRAMES_A_TOKEN)
        self._upsample = cached_conv(target, tables.take(), by_phase(joined, FRAMES_A_TOKEN), bias)
        self._stacks = [[_Layer(target, config.attention_heads, read, name, tables) for name in each] for each in names]
        self._gain, self._bias = (target.put(each * math.sqrt(width)) for each in pair(read, "encoder.up_embed.out.1"))
        self._last_gains = [*map(target.put, pair(read, "encoder.after_norm"))]
        self._last_norm = target.choose(ops.ADD_LAYER_NORM, SITE, width=width)
        weight, bias = pair(read, "encoder_proj")
        self._project = Linear(target, SITE, weight, several=True, bias=bias)

        # Row r encodes the distance r - frames. A call's padding may reach as far past the last frame again.
        rates = torch.exp(torch.arange(0, width, 2, dtype=torch.float32) * -(math.log(10_000) / width))
        angles = torch.arange(-self._frames, 2 * self._frames, dtype=torch.float32)[:, None] * rates
        self._encodings = target.put(torch.stack([angles.sin(), angles.cos()], 2).flatten(1))
        self._descending = target.put(torch.arange(2 * self._frames - 1, -1, -1))
        self._columns = target.put(torch.arange(self._frames))
        self._halves = target.put(torch.arange(self._frames)[:, None] // FRAMES_A_TOKEN)

    def __call__(self, x: Tensor, window: Tensor, keys: Tensor, ends: Tensor, starts: Tensor) -> Tensor:
        """x has a row for each token. The other arguments are by frame, and `starts` is (batch, 1)."""
        hidden, cells = self._columns[: keys.shape[1]] >= ends[:, None, :, None], window[:, SPAN:]
        slow, first_tokens = slice(None, None, FRAMES_A_TOKEN), F.embedding(starts, self._halves)[:, :, 0]
        context = self._context(cells[:, slow], keys[:, slow], hidden[:, :, slow, slow], first_tokens)
        x = torch.add(*self._through(self._stacks[0], x, context))
        x = self._upsample(x, context.cells, taps_of(window[:, slow], x.shape[1], 3)).view(*cells.shape, -1)
        x = F.layer_norm(x, x.shape[2:], self._gain, self._bias, _EPS)
        x, residual = self._through(self._stacks[1], x, self._context(cells, keys, hidden, starts))
        return self._project(self._last_norm(x, residual, *self._last_gains, _EPS))

    def _context(self, cells: Tensor, keys: Tensor, hidden: Tensor, starts: Tensor) -> _Context:
        queries, length = hidden.shape[2:]
        rows = starts + self._descending[self._frames - queries : self._frames + length - 1]
        cells, keys, hidden = (each.contiguous() for each in (cells.flatten(), keys, hidden))
        return _Context(cells, keys, hidden, F.embedding(rows, self._encodings))

    def _through(self, layers: list[_Layer], x: Tensor, context: _Context) -> tuple[Tensor, Tensor]:
        residual = torch.zeros_like(x)
        for layer in layers:
            x, residual = layer(x, residual, context)
        return x, residual
