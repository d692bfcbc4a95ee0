"""The short-time Fourier transform and its inverse, as matmuls on real numbers. They have no sizes.

`torch.istft` reads a value back, so no graph can hold it, and several of CANN's operators refuse complex tensors.
A spectrum here is (batch, frames, 2 * bins): the real parts of a one-sided transform, then the imaginary parts.
Neither operator pads or trims. `layers/stft.py` does that as torch does.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.ops.contract import Call, Draw, Operator, pieces


def forward_basis(window: Tensor) -> Tensor:
    """(2 * bins, n_fft) on the host. `window` has n_fft values."""
    waves = torch.fft.rfft(torch.diag(window.cpu().double()), dim=0)
    return torch.cat([waves.real, waves.imag]).float()


def inverse_basis(window: Tensor) -> Tensor:
    """(n_fft, 2 * bins) on the host."""
    bins = torch.eye(len(window) // 2 + 1, dtype=torch.complex128, device="cpu")
    waves = torch.fft.irfft(torch.cat([bins, 1j * bins], 1), len(window), dim=0)
    return (waves * window.cpu()[:, None]).float()


def stft(wave: Tensor, basis: Tensor, hop: int) -> Tensor:
    """wave is (batch, samples). Frame i begins at sample i * hop."""
    return F.linear(wave.unfold(1, basis.shape[1], hop).contiguous(), basis.to(wave.dtype))


def istft(spectrum: Tensor, basis: Tensor, hop: int) -> Tensor:
    """Adds up the overlapping frames, which gives (batch, (frames - 1) * hop + n_fft).

    Divide that by the sum of the squared windows. This operator gives it too, for a spectrum of ones (batch, frames, 1)
    and the squared window as the basis.
    """
    (batch, frames, _), size = spectrum.shape, len(basis)
    taps = pieces(size, hop)
    width, steps = taps * hop, frames + taps - 1
    padded = F.pad(F.linear(spectrum, basis.to(spectrum.dtype)), (0, width - size, taps - 1, taps - 1)).contiguous()
    # A hop of the result is the last hop of the oldest frame that covers it, the last but one of the next, and so on.
    strides = padded.stride(0), width, width - hop, 1
    overlapping = padded.as_strided((batch, steps, taps, hop), strides, padded.storage_offset() + width - hop)
    return overlapping.sum(2).flatten(1)[:, : (frames - 1) * hop + size]


def _waves(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    yield draw(2, 50), forward_basis(draw(16)).to(c.dtype), 4


def _spectra(c: Call, draw: Draw) -> Iterator[tuple[Any, ...]]:
    for hop in (4, 5):
        yield draw(2, 7, 18), inverse_basis(draw(16)).to(c.dtype), hop


STFT = Operator("stft", stft, (), examples=_waves)
ISTFT = Operator("istft", istft, (), examples=_spectra)
