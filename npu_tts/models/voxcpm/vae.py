"""The VAE's streaming decoder. It always runs in fp32, as in the reference implementation."""

import math
from bisect import bisect_left
from dataclasses import replace

import torch
from torch import Tensor

from npu_tts import ops
from npu_tts.layers.streaming import Block, CausalConv, CausalUpsample, StreamState, chain, residual, snake
from npu_tts.models.checkpoint import Read
from npu_tts.models.dac import DILATIONS, fold_weight_norm, snake_parameters
from npu_tts.models.voxcpm.config import VaeShape


class VaeDecoder:
    def __init__(self, target: ops.Target, shape: VaeShape, read: Read, slots: int, patch: int = 1) -> None:
        target = replace(target, dtype=torch.float32)
        self.sample_rate, self.frame_samples = shape.out_rate, patch * math.prod(shape.decoder_strides)
        self.state = state = StreamState(target, slots)
        kernel = target.choose(ops.SNAKE, "VAE")

        def conv(name: str, dilation: int = 1, depthwise: bool = False) -> Block:
            weight, bias = fold_weight_norm(read, name)
            return CausalConv(state, weight, bias, dilation, len(weight) if depthwise else 1)

        def activation(name: str) -> Block:
            return snake(target, kernel, *snake_parameters(read, name))

        def unit(name: str, dilation: int) -> Block:
            first = conv(f"{name}.1", dilation, depthwise=True)
            return residual(activation(f"{name}.0"), first, activation(f"{name}.2"), conv(f"{name}.3"))

        def for_rate(name: str) -> Block:
            bucket = bisect_left(shape.rate_boundaries, shape.out_rate)
            scale, bias = (target.put(read(f"{name}.{x}_embed.weight")[bucket, :, None]) for x in ("scale", "bias"))
            return lambda x, slots: torch.addcmul(bias, x, scale)

        blocks = [conv("decoder.model.0", depthwise=True), conv("decoder.model.1")]
        for i, stride in enumerate(shape.decoder_strides, 2):
            name = f"decoder.model.{i}.block"
            blocks += [for_rate(f"decoder.sr_cond_model.{i}")] if shape.rate_boundaries else []
            blocks += [activation(f"{name}.0"), CausalUpsample(state, *fold_weight_norm(read, f"{name}.1"), stride)]
            blocks += [unit(f"{name}.{j}.block", dilation) for j, dilation in enumerate(DILATIONS, 2)]
        end = len(shape.decoder_strides) + 2
        self.before_tanh = chain(*blocks, activation(f"decoder.model.{end}"), conv(f"decoder.model.{end + 1}"))

    def __call__(self, slots: Tensor, positions: Tensor, patches: Tensor) -> Tensor:
        """patches (batch, frames, patch, latent) to (batch, frames, samples). Only the shape of `positions` is used."""
        return self.before_tanh(patches.flatten(1, 2).transpose(1, 2), slots).tanh().view(*positions.shape, -1)
