"""The codec's streaming decoder. It turns codes into samples, and keeps each layer's context for each slot."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts import ops
from npu_tts.graph import Buckets
from npu_tts.layers.causal_convs import CausalConvs, Layer, Signal, through
from npu_tts.layers.kv_cache import WindowCache
from npu_tts.layers.streaming import StreamState
from npu_tts.layers.transformer import Rotary, Stack
from npu_tts.models.checkpoint import Pair, Read, pair
from npu_tts.models.dac import DILATIONS
from npu_tts.models.qwen3_tts.config import CodecShape


class Codec:
    def __init__(self, target: ops.Target, shape: CodecShape, read: Read, buckets: Buckets) -> None:
        self._target, self._shape, self._read = target, shape, lambda name: read(f"decoder.{name}").float()
        self.sample_rate, self.frame_samples = shape.sample_rate, math.prod((*shape.upsamplers, *shape.strides))
        self.state = StreamState(target, buckets.slots)
        self._convs = convs = CausalConvs(self.state, "codec")

        self._table = target.put(self._codebooks())
        self._offsets = target.put(torch.arange(shape.codebooks) * shape.codebook_size)
        self._embed = target.choose(ops.EMBEDDING_SUM, "codec", groups=shape.codebooks, width=shape.codebook_dim)
        # Nothing lies between these two layers, so they are one convolution.
        (weight, bias), (enter, enter_bias) = self._conv("pre_conv"), pair(self._read, "pre_transformer.input_proj")
        self._enter = convs.conv(torch.einsum("oi,ick->ock", enter, weight), enter @ bias + enter_bias)
        self._entered = convs.window(len(enter))
        self._stack = Stack(target, shape.stack, self._read, "pre_transformer.", "codec")
        positions = buckets.capacity + buckets.chunks[-1]
        self._rotary = Rotary(target, shape.stack, positions)
        self._cache = WindowCache(target, shape.stack, buckets.slots, shape.window, buckets.chunks[-1], positions)
        self.state.tensors += self._cache.by_slot()

        leave, convs.bias = pair(self._read, "pre_transformer.output_proj")
        self._exit, self._layers = target.put(leave), list[Layer]()
        for i, stride in enumerate(shape.upsamplers):
            self._layers += convs.upsample(*self._conv(f"upsample.{i}.0"), stride), self._convnext(f"upsample.{i}.1")
        self._layers.append(convs.conv(*self._conv("decoder.0")))
        for i, stride in enumerate(shape.strides, 1):
            block = f"decoder.{i}.block"
            self._layers.append(convs.upsample(*self._conv(f"{block}.1"), stride, self._snake(f"{block}.0")))
            self._layers += [self._unit(f"{block}.{j}", dilation) for j, dilation in enumerate(DILATIONS, 2)]
        weight, bias = self._conv(f"decoder.{len(shape.strides) + 2}")
        self._layers.append(convs.conv(weight, bias, self._snake(f"decoder.{len(shape.strides) + 1}")))
        self._bias = bias.to(target.device, copy=True)
        convs.close()
        del self._read  # closes the file

    def __call__(self, slots: Tensor, positions: Tensor, codes: Tensor) -> Tensor:
        """slots (batch,), positions (batch, frames) and codes (batch, frames, groups) to (batch, frames, samples).

        The result is fp32 and not yet clamped, so that an overflow can be seen.
        """
        codes = codes.clamp(max=self._shape.codebook_size - 1)  # the end of speech is an id beyond the codebook
        self._convs.begin(slots)
        (x,) = self._entered(self._enter(Signal(self._embed(codes, self._table, self._offsets, None))))
        x = self._stack(x, self._rotary(positions), self._cache.layers, self._cache.view(slots, positions))
        wave = through(self._layers, F.linear(x, self._exit)).x
        self._convs.end(slots)
        return (wave.float() + self._bias).view(*positions.shape, -1)

    def _codebooks(self) -> Tensor:
        """Return all codebooks as one table, divided by their usage and with the output projection folded in."""
        books = []
        for name, count in (("quantizer.rvq_first", 1), ("quantizer.rvq_rest", self._shape.codebooks - 1)):
            projection = self._read(f"{name}.output_proj.weight")[:, :, 0]
            for book in (f"{name}.vq.layers.{i}._codebook" for i in range(count)):
                usage = self._read(f"{book}.cluster_usage").clamp(min=1e-5)
                books.append(F.linear(self._read(f"{book}.embedding_sum") / usage[:, None], projection))
        return torch.cat(books)

    def _conv(self, name: str) -> Pair:
        return pair(self._read, f"{name}.conv")

    def _snake(self, name: str) -> Pair:
        frequency, divisor = (self._read(f"{name}.{part}").exp() for part in ("alpha", "beta"))
        return frequency, 1 / (divisor + 1e-9)

    def _unit(self, name: str, dilation: int) -> Layer:
        snakes = self._snake(f"{name}.act1"), self._snake(f"{name}.act2")
        return self._convs.unit(snakes, (self._conv(f"{name}.conv1"), self._conv(f"{name}.conv2")), dilation)

    def _convnext(self, name: str) -> Layer:
        convs, put = self._convs, self._target.put
        depthwise, completed = convs.branch(*self._conv(f"{name}.dwconv")), convs.window(self._shape.latent)
        (gain, shift), widen = (map(put, pair(self._read, f"{name}.{part}")) for part in ("norm", "pwconv1"))
        gamma, (weight, bias) = self._read(f"{name}.gamma"), pair(self._read, f"{name}.pwconv2")
        wide, narrow, convs.bias = [*widen], put(gamma[:, None] * weight), gamma * bias

        def layer(signal: Signal) -> Signal:
            y, plain = depthwise(signal)
            y = F.layer_norm(completed(Signal(y))[0], gain.shape, gain, shift, 1e-6)
            return Signal(F.linear(F.gelu(F.linear(y, *wide)), narrow), plain)

        return layer
