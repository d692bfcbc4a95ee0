"""Encodes a clip as patches of latents. A continuation is padded at its start, and a reference at its end."""

import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.errors import InputError
from npu_tts.models.clips import Clip, ClipEncoder, resample
from npu_tts.models.dac import DILATIONS, fold_weight_norm, snake_parameters
from npu_tts.models.voxcpm import tensors
from npu_tts.models.voxcpm.config import Config
from npu_tts.ops import SNAKE


def _resample_as_torchaudio(clip: Clip, wanted: int) -> Tensor:
    """Version 1 uses torchaudio's default filter: a Hann-windowed sinc of six zero crossings, at 99% of Nyquist."""
    wave = torch.tensor(clip.samples)
    if clip.rate == wanted:
        return wave
    step, cutoff = clip.rate / wanted, 0.99 * min(1, wanted / clip.rate)
    reach = math.ceil(6 / cutoff)
    centres = torch.arange(math.ceil(len(wave) * wanted / clip.rate), dtype=torch.float64) * step
    padded, before, result = F.pad(wave, (reach, reach + 2)), centres.long(), torch.zeros_like(centres)
    for tap in range(-reach, reach + 2):
        distance = ((before + tap - centres) * cutoff).clamp(-6, 6)
        result += padded[before + tap + reach] * distance.sinc() * (distance * math.pi / 12).cos().square()
    return (result * cutoff).float()


class VoxClipEncoder(ClipEncoder):
    def __init__(self, folder: Path, config: Config) -> None:
        parts = ("continuation", "reference")[: config.version]
        super().__init__(f"VoxCPM version {config.version} at {config.vae.in_rate} Hz", parts)
        self._config, self._read = config, tensors.open_vae(folder, config)

    def _encode(self, clip: Clip, part: str) -> Tensor:
        config, shape = self._config, self._config.vae
        wave = resample(*clip, shape.in_rate) if config.version == 2 else _resample_as_torchaudio(clip, shape.in_rate)
        short = -len(wave) % (config.patch * math.prod(shape.encoder_strides))
        x = self._conv("encoder.block.0", F.pad(wave, (short, 0) if part == "continuation" else (0, short))[None])
        for i, stride in enumerate(shape.encoder_strides, 1):
            block = f"encoder.block.{i}.block"
            for j, dilation in enumerate(DILATIONS):
                y = self._conv(f"{block}.{j}.block.1", self._snake(f"{block}.{j}.block.0", x), dilation)
                x = x + self._conv(f"{block}.{j}.block.3", self._snake(f"{block}.{j}.block.2", y))
            x = self._snake(f"{block}.3", x)
            late = stride % 2 if config.version == 1 else 0  # version 1 pads an odd stride by one more
            x = self._conv(f"{block}.4", F.pad(x, (late, 0)), stride=stride)
        return self._conv("encoder.fc_mu", x).T.unflatten(0, (-1, config.patch))

    def _conv(self, name: str, x: Tensor, dilation: int = 1, stride: int = 1) -> Tensor:
        """A causal convolution over (channels, time)."""
        weight, bias = fold_weight_norm(self._read, name)
        x = F.pad(x, ((weight.shape[2] - 1) * dilation + 1 - stride, 0))
        return F.conv1d(x, weight, bias, stride, dilation=dilation, groups=len(x) // weight.shape[1])

    def _snake(self, name: str, x: Tensor) -> Tensor:
        return SNAKE.reference(x, *snake_parameters(self._read, name))

    def _check(self, array: np.ndarray, part: str) -> None:
        shape = self._config.patch, self._config.vae.latent
        if array.shape[1:] != shape or not len(array) or not np.isfinite(array).all():
            raise InputError(f"An encoded clip for this checkpoint is finite patches shaped {shape}.")
