"""`torch.stft` and `torch.istft` on real tensors. Neither direction reads a value back, so a graph can hold both."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from npu_tts import ops
from npu_tts.errors import InputError
from npu_tts.ops.contract import pieces
from npu_tts.ops.stft import forward_basis, inverse_basis

MAX_FFT = 4096  # each of the two bases then takes 64 MiB
_LEAST_ENVELOPE = 1e-11  # torch's


class Stft(nn.Module):
    """A one-sided transform, with the arguments of `torch.stft`. Move it to the device as any module.

    A spectrum is ([batch,] bins, frames, 2), as `torch.view_as_real` gives it. It adds no key to a state dict.
    """

    analysis: Tensor
    synthesis: Tensor
    squared_window: Tensor

    def __init__(
        self,
        n_fft: int,
        hop_length: int | None = None,
        win_length: int | None = None,
        window: Tensor | None = None,
        center: bool = True,
        pad_mode: str = "reflect",
        normalized: bool = False,
    ) -> None:
        super().__init__()
        self.n_fft, self.hop = n_fft, n_fft // 4 if hop_length is None else hop_length
        self.margin, self.pad_mode = n_fft // 2 if center else 0, pad_mode
        width = n_fft if win_length is None else win_length
        if not 0 < width <= n_fft <= MAX_FFT or self.hop < 1:
            raise InputError(
                f"An STFT needs 0 < win_length <= n_fft <= {MAX_FFT} and hop_length > 0, "
                f"not win_length={width}, n_fft={n_fft} and hop_length={self.hop}."
            )
        window = torch.ones(width, device="cpu") if window is None else window.detach().cpu()
        if window.shape != (width,) or window.is_complex():
            raise InputError(f"The window must be {width} real values, not {tuple(window.shape)} of {window.dtype}.")
        window = F.pad(window.double(), ((n_fft - width) // 2, (n_fft - width + 1) // 2))
        gain = n_fft**0.5 if normalized else 1.0
        # The operators' bases have all real parts first. Here each bin's two parts are neighbours, as in torch.
        order = torch.arange(2 * (n_fft // 2 + 1), device="cpu").view(2, -1).T.flatten()
        self.register_buffer("analysis", forward_basis(window / gain)[order], persistent=False)
        self.register_buffer("synthesis", inverse_basis(window * gain)[:, order].contiguous(), persistent=False)
        self.register_buffer("squared_window", window.square().float()[:, None], persistent=False)
        self._squares = window.square().numpy()

    def forward(self, wave: Tensor) -> Tensor:
        """wave is ([batch,] samples)."""
        if wave.dim() not in (1, 2) or not wave.is_floating_point():
            raise InputError(f"A wave must be ([batch,] samples) of floats, not {tuple(wave.shape)} of {wave.dtype}.")
        mirrored = {"reflect": self.margin + 1, "circular": self.margin}.get(self.pad_mode, 1)
        if wave.shape[-1] < (least := max(mirrored, self.n_fft - 2 * self.margin)):
            raise InputError(f"This STFT needs at least {least} samples, not {wave.shape[-1]}.")
        rows = torch.atleast_2d(wave)
        if self.margin:
            rows = F.pad(rows[None], (self.margin, self.margin), self.pad_mode)[0]
        spectrum = ops.STFT.reference(rows, self.analysis, self.hop).unflatten(2, (-1, 2)).transpose(1, 2)
        return spectrum if wave.dim() == 2 else spectrum[0]

    def inverse(self, spectrum: Tensor, length: int | None = None) -> Tensor:
        """Return ([batch,] samples). With a `length`, the wave is cut to it or padded with zeros."""
        bins, shape = self.n_fft // 2 + 1, tuple(spectrum.shape)
        if len(shape) not in (3, 4) or shape[-3::2] != (bins, 2) or 0 in shape or not spectrum.is_floating_point():
            raise InputError(
                f"A spectrum must be ([batch,] {bins}, frames, 2) of floats, not {shape} of {spectrum.dtype}."
            )
        frames = shape[-2]
        whole = (frames - 1) * self.hop + self.n_fft
        end = whole - self.margin if length is None else self.margin + length
        self._require_overlap(frames, min(end, whole))
        rows = spectrum.transpose(-3, -2).reshape(-1, frames, 2 * bins)
        summed = ops.ISTFT.reference(rows, self.synthesis, self.hop)
        envelope = ops.ISTFT.reference(rows.new_ones(1, frames, 1), self.squared_window, self.hop)
        wave = summed[:, self.margin : end] / envelope[:, self.margin : end]
        if end > whole:
            wave = F.pad(wave, (0, end - whole))
        return wave if len(shape) == 4 else wave[0]

    def _require_overlap(self, frames: int, end: int) -> None:
        """torch reads the envelope back for this check. The envelope's middle repeats, so a few frames show it all."""
        if end <= self.margin:
            raise InputError("The inverse STFT would have no samples. Give it more frames, or a length above 0.")
        frames = min(frames, pieces(end, self.hop))
        kept = min(frames, 3 * pieces(self.n_fft, self.hop))
        envelope = np.zeros(kept * self.hop + self.n_fft)
        for start in range(0, kept * self.hop, self.hop):
            envelope[start : start + self.n_fft] += self._squares
        if envelope[self.margin : end - (frames - kept) * self.hop].min() < _LEAST_ENVELOPE:
            raise InputError(
                "The STFT has no inverse, because the windows are zero at some samples. "
                "Use center=True, a shorter hop or another window."
            )
