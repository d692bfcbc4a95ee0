"""A VITS checkpoint in memory, under the names of the original training code, with weight norm folded."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np
import torch
from torch import Tensor

from npu_tts.layers.linear import Linear
from npu_tts.models.checkpoint import Pair, pair
from npu_tts.ops import Target


@dataclass(frozen=True)
class VitsWeights:
    arrays: Mapping[str, np.ndarray]
    dilations: Mapping[str, int]  # by convolution, as are the strides
    strides: Mapping[str, int]

    def __call__(self, name: str) -> Tensor:
        return torch.tensor(self.arrays[name], dtype=torch.float32)

    def conv(self, name: str) -> Pair:
        return pair(self, name)

    def numbered(self, prefix: str) -> list[str]:
        """Return the names `prefix`.0, `prefix`.1 and so on, for the layers that exist."""
        layers = (f"{prefix}.{number}" for number in count())
        return list(takewhile(lambda layer: any(name.startswith(f"{layer}.") for name in self.arrays), layers))

    def linear(self, target: Target, site: str, name: str) -> Linear:
        """Return a convolution as one matmul over its concatenated taps, the oldest first."""
        weight, bias = self.conv(name)
        return Linear(target, site, weight.transpose(1, 2).flatten(1), bias=bias)

    def by_speaker(self, name: str) -> Tensor:
        """Apply the convolution `name` to each speaker's embedding: (speakers, out). A single voice gets zero."""
        if "emb_g.weight" not in self.arrays:
            return torch.zeros(1, 1, dtype=torch.float32)
        weight, bias = self.conv(name)
        return torch.addmm(bias, self("emb_g.weight"), weight[:, :, 0].T)
