"""The VAE's streaming decoder. It always runs in fp32, as in the reference implementation."""

import math
from bisect import bisect_left
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from npu_tts import ops
from npu_tts.layers.causal_convs import CausalConvs, through
from npu_tts.layers.streaming import StreamState
from npu_tts.models.checkpoint import Pair, Read
from npu_tts.models.dac import DILATIONS, fold_weight_norm, snake_parameters
from npu_tts.models.voxcpm.config import VaeShape


class VaeDecoder:
    def __init__(self, target: ops.Target, shape: VaeShape, read: Read, slots: int, patch: int = 1) -> None:
        target = replace(target, dtype=torch.float32)
        self.sample_rate, self.frame_samples = shape.out_rate, patch * math.prod(shape.decoder_strides)
        self.state = StreamState(target, slots)
        self._convs = convs = CausalConvs(self.state, "VAE")
        conv, snake = partial(fold_weight_norm, read), partial(snake_parameters, read)

        def for_rate(name: str) -> Pair:
            bucket = bisect_left(shape.rate_boundaries, shape.out_rate)
            return read(f"{name}.scale_embed.weight")[bucket], read(f"{name}.bias_embed.weight")[bucket]

        self._layers = [convs.conv(*conv(f"decoder.model.{i}")) for i in range(2)]
        for i, stride in enumerate(shape.decoder_strides, 2):
            name = f"decoder.model.{i}.block"
            affine = for_rate(f"decoder.sr_cond_model.{i}") if shape.rate_boundaries else None
            self._layers.append(convs.upsample(*conv(f"{name}.1"), stride, snake(f"{name}.0"), affine))
            for j, dilation in enumerate(DILATIONS, 2):
                unit = f"{name}.{j}.block"
                snakes = snake(f"{unit}.0"), snake(f"{unit}.2")
                self._layers.append(convs.unit(snakes, (conv(f"{unit}.1"), conv(f"{unit}.3")), dilation))
        end = len(shape.decoder_strides) + 2
        weight, bias = conv(f"decoder.model.{end + 1}")
        self._layers.append(convs.conv(weight, bias, snake(f"decoder.model.{end}")))
        self._bias = target.put(bias)
        convs.close()

    def before_tanh(self, latents: Tensor, slots: Tensor) -> Tensor:
        """(batch, steps, latent) to (batch, samples, 1)."""
        self._convs.begin(slots)
        wave = through(self._layers, latents).x + self._bias
        self._convs.end(slots)
        return wave

    def __call__(self, slots: Tensor, positions: Tensor, patches: Tensor) -> Tensor:
        """patches (batch, frames, patch, latent) to (batch, frames, samples). Only the shape of `positions` is used."""
        return self.before_tanh(patches.flatten(1, 2), slots).tanh().view(*positions.shape, -1)
