"""The ECAPA-TDNN speaker encoder, which turns a clip into one vector. It runs on the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.models.checkpoint import Weights, pair
from npu_tts.models.clips import mel_filters
from npu_tts.models.qwen3_tts.config import SpeakerShape

_FFT, _HOP = 1024, 256


def _statistics(x: Tensor, weights: Tensor | float) -> Tensor:
    """Weighted mean and deviation over time: (channels, time) to (2 * channels, 1)."""
    mean = (weights * x).sum(1, keepdim=True)
    variance = (weights * (x - mean).square()).sum(1, keepdim=True)
    return torch.cat([mean, variance.clamp(min=1e-12).sqrt()])


class SpeakerEncoder:
    def __init__(self, shape: SpeakerShape, read: Weights) -> None:
        self._shape, self._read = shape, read
        self._mel_bank = mel_filters(_FFT, shape.mel_dim, 0, shape.sample_rate / 2, shape.sample_rate)

    def __call__(self, wave: Tensor) -> Tensor:
        """(time,) to (width,)."""
        dilations = self._shape.enc_dilations
        x = self._conv("blocks.0.conv", self._log_mel(wave), dilations[0]).relu()
        depths = []
        for i, dilation in enumerate(dilations[1:-1], 1):
            x = x + self._block(f"blocks.{i}", x, dilation)
            depths.append(x)
        x = self._conv("mfa.conv", torch.cat(depths), dilations[-1]).relu()
        context = torch.cat([x, _statistics(x, 1 / x.shape[1]).expand(-1, x.shape[1])])
        attention = self._conv("asp.conv", self._conv("asp.tdnn.conv", context).relu().tanh()).softmax(1)
        return self._conv("fc", _statistics(x, attention))[:, 0]

    def _log_mel(self, wave: Tensor) -> Tensor:
        margin = (_FFT - _HOP) // 2
        padded = F.pad(wave[None], (margin, margin), "reflect")[0]
        spectrum = torch.stft(padded, _FFT, _HOP, window=torch.hann_window(_FFT), center=False, return_complex=True)
        magnitude = (spectrum.real.square() + spectrum.imag.square() + 1e-9).sqrt()
        return (self._mel_bank @ magnitude).clamp(min=1e-5).log()

    def _conv(self, name: str, x: Tensor, dilation: int = 1) -> Tensor:
        weight, bias = (tensor.float() for tensor in pair(self._read, f"speaker_encoder.{name}"))
        margin = dilation * (weight.shape[2] - 1) // 2
        return F.conv1d(F.pad(x, (margin, margin), "reflect"), weight, bias, dilation=dilation)

    def _block(self, name: str, x: Tensor, dilation: int) -> Tensor:
        """Res2Net, then squeeze and excitation."""
        parts = list(self._conv(f"{name}.tdnn1.conv", x).relu().chunk(self._shape.enc_res2net_scale))
        for i in range(1, len(parts)):
            summed = parts[i] if i == 1 else parts[i] + parts[i - 1]
            parts[i] = self._conv(f"{name}.res2net_block.blocks.{i - 1}.conv", summed, dilation).relu()
        x = self._conv(f"{name}.tdnn2.conv", torch.cat(parts)).relu()
        squeezed = self._conv(f"{name}.se_block.conv1", x.mean(1, keepdim=True)).relu()
        return x * self._conv(f"{name}.se_block.conv2", squeezed).sigmoid()
