"""The codec's streaming decoder. It turns codes into samples, and keeps each layer's context for each slot."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts import ops
from npu_tts.graph import Buckets
from npu_tts.layers.kv_cache import WindowCache
from npu_tts.layers.streaming import Block, CausalConv, CausalUpsample, StreamState, chain, residual, snake
from npu_tts.layers.transformer import Rotary, Stack
from npu_tts.models.checkpoint import Read, pair
from npu_tts.models.dac import DILATIONS
from npu_tts.models.qwen3_tts.config import CodecShape


class Codec:
    def __init__(self, target: ops.Target, shape: CodecShape, read: Read, buckets: Buckets) -> None:
        self._target, self._shape, self._read = target, shape, lambda name: read(f"decoder.{name}").float()
        self.sample_rate, self.frame_samples = shape.sample_rate, math.prod((*shape.upsamplers, *shape.strides))
        self.state = StreamState(target, buckets.slots)
        self._snake_kernel = target.choose(ops.SNAKE, "codec")

        self._table = target.put(self._codebooks())
        self._offsets = target.put(torch.arange(shape.codebooks) * shape.codebook_size)
        self._embed = target.choose(ops.EMBEDDING_SUM, "codec", groups=shape.codebooks, width=shape.codebook_dim)
        self._pre_conv = self._conv("pre_conv")
        self._enter, self._exit = (self._pair(f"pre_transformer.{x}_proj") for x in ("input", "output"))
        self._stack = Stack(target, shape.stack, self._read, "pre_transformer.", "codec")
        positions = buckets.capacity + buckets.chunks[-1]
        self._rotary = Rotary(target, shape.stack, positions)
        self._cache = WindowCache(target, shape.stack, buckets.slots, shape.window, buckets.chunks[-1], positions)
        self.state.tensors += self._cache.by_slot()

        blocks: list[Block] = []
        for i, stride in enumerate(shape.upsamplers):
            blocks += [self._upsample(f"upsample.{i}.0", stride), self._convnext(f"upsample.{i}.1")]
        blocks.append(self._conv("decoder.0"))
        for i, stride in enumerate(shape.strides, 1):
            blocks += [self._snake(f"decoder.{i}.block.0"), self._upsample(f"decoder.{i}.block.1", stride)]
            blocks += [self._unit(f"decoder.{i}.block.{j}", d) for j, d in enumerate(DILATIONS, 2)]
        end = len(shape.strides) + 1
        self._to_wave = chain(*blocks, self._snake(f"decoder.{end}"), self._conv(f"decoder.{end + 1}"))
        del self._read  # closes the file

    def __call__(self, slots: Tensor, positions: Tensor, codes: Tensor) -> Tensor:
        """slots (batch,), positions (batch, frames) and codes (batch, frames, groups) to (batch, frames, samples).

        The result is fp32 and not yet clamped, so that an overflow can be seen.
        """
        codes = codes.clamp(max=self._shape.codebook_size - 1)  # the end of speech is an id beyond the codebook
        x = self._pre_conv(self._embed(codes, self._table, self._offsets, None).transpose(1, 2), slots)
        x = F.linear(x.transpose(1, 2).contiguous(), *self._enter)  # a strided input would add its bias separately
        x = self._stack(x, self._rotary(positions), self._cache.layers, self._cache.view(slots, positions))
        return self._to_wave(F.linear(x, *self._exit).transpose(1, 2), slots).float().view(*positions.shape, -1)

    def _codebooks(self) -> Tensor:
        """Return all codebooks as one table, divided by their usage and with the output projection folded in."""
        books = []
        for name, count in (("quantizer.rvq_first", 1), ("quantizer.rvq_rest", self._shape.codebooks - 1)):
            projection = self._read(f"{name}.output_proj.weight")[:, :, 0]
            for book in (f"{name}.vq.layers.{i}._codebook" for i in range(count)):
                usage = self._read(f"{book}.cluster_usage").clamp(min=1e-5)
                books.append(F.linear(self._read(f"{book}.embedding_sum") / usage[:, None], projection))
        return torch.cat(books)

    def _pair(self, name: str) -> list[Tensor]:
        return [self._target.put(tensor) for tensor in pair(self._read, name)]

    def _conv(self, name: str, dilation: int = 1, groups: int = 1) -> Block:
        return CausalConv(self.state, *pair(self._read, f"{name}.conv"), dilation, groups)

    def _upsample(self, name: str, stride: int) -> Block:
        return CausalUpsample(self.state, *pair(self._read, f"{name}.conv"), stride)

    def _snake(self, name: str) -> Block:
        frequency, divisor = (self._read(f"{name}.{part}").exp() for part in ("alpha", "beta"))
        return snake(self._target, self._snake_kernel, frequency, 1 / (divisor + 1e-9))

    def _unit(self, name: str, dilation: int) -> Block:
        first = self._snake(f"{name}.act1"), self._conv(f"{name}.conv1", dilation)
        return residual(*first, self._snake(f"{name}.act2"), self._conv(f"{name}.conv2"))

    def _convnext(self, name: str) -> Block:
        depthwise = self._conv(f"{name}.dwconv", groups=self._shape.latent)
        norm, widen = self._pair(f"{name}.norm"), self._pair(f"{name}.pwconv1")
        gamma, (weight, bias) = self._read(f"{name}.gamma"), pair(self._read, f"{name}.pwconv2")
        narrow = self._target.put(gamma[:, None] * weight), self._target.put(gamma * bias)

        def block(x: Tensor, slots: Tensor) -> Tensor:
            y = F.layer_norm(depthwise(x, slots).transpose(1, 2), norm[0].shape, norm[0], norm[1], 1e-6)
            return x + F.linear(F.gelu(F.linear(y, *widen)), *narrow).transpose(1, 2)

        return block
