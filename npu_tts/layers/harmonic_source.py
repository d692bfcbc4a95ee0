"""The source of a source-filter vocoder: sines at the harmonics of a pitch, plus noise, as a streamed spectrum."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts import ops
from npu_tts.layers.streaming import History, StreamState
from npu_tts.ops.stft import forward_basis

NOISE_FRAMES = 512  # the noise repeats after this many frames


@dataclass(frozen=True)
class SourceShape:
    sample_rate: int
    frame_samples: int
    harmonics: int  # with the fundamental
    amplitude: float
    voiced_noise: float
    threshold: float  # in Hz: a frame with a higher pitch is voiced
    n_fft: int
    hop: int
    causal: bool  # then the phase is constant within a frame, and the noise is uniform

    def noise(self) -> Tensor:
        """(NOISE_FRAMES * frame_samples, harmonics). It is the same for every speech."""
        draw = torch.rand if self.causal else torch.randn
        size, generator = (NOISE_FRAMES * self.frame_samples, self.harmonics), torch.Generator().manual_seed(0)
        return draw(size, generator=generator, dtype=torch.float32)


class HarmonicSource:
    """Its spectrum is one frame later than its pitch. `weight` (1, harmonics) and `bias` mix the harmonics.

    Each slot keeps the phase of the fundamental as a fraction of a cycle, so a long speech loses no precision. The
    phase is summed by frame. Summing by sample and then downsampling, as SineGen does, has stopped Ascend cards.
    """

    def __init__(self, state: StreamState, shape: SourceShape, weight: Tensor, bias: Tensor, frames: int) -> None:
        target, self._shape, size = state.target, shape, shape.frame_samples
        self._history, self._phases, self._store = History(state, 2, 2), state.add(1), target.store
        self._mix, self._bias = target.put(weight * shape.amplitude), float(bias)
        self._noise = target.put((shape.noise() @ weight[0]).view(-1, size))
        self._noise_rows = target.put(torch.arange(frames)[:, None] % NOISE_FRAMES)
        self._radians = target.put(2 * math.pi * torch.arange(1, shape.harmonics + 1))
        from_middle = (torch.arange(size) + 0.5) / size - 0.5
        self._before, self._after = target.put(from_middle.clamp(max=0)), target.put(from_middle.clamp(min=0))
        self._stft = target.choose(ops.STFT, "vocoder")
        self._basis = target.put(forward_basis(torch.hann_window(shape.n_fft, dtype=torch.float32)))

    def __call__(self, slots: Tensor, pitch: Tensor, sounding: Tensor, frames: Tensor) -> Tensor:
        """pitch and sounding are (batch, n). `frames` (batch, n + 2) numbers them, after the two that came before.

        Returns (batch, n * frame_samples / hop, n_fft + 2). A centred transform has one more frame than that. It is
        the last one before the speech.
        """
        shape, count = self._shape, pitch.shape[1]
        pitch, sounding = self._history(torch.stack([pitch * sounding, sounding], 1), slots)[..., None].unbind(1)
        cycles = pitch * (shape.frame_samples / shape.sample_rate)
        phase = (cycles - cycles.floor()).cumsum(1) + self._phases.index_select(0, slots)[..., None]
        phase = phase - phase.floor()
        self._store(phase[:, count - 1], self._phases, slots)
        if not shape.causal:  # interpolate between the middles of the frames
            phase = torch.addcmul(phase, cycles * _shifted(sounding, 1), self._before)
            phase = torch.addcmul(phase, _shifted(cycles, -1), self._after)
        sines = F.linear((phase[..., None] * self._radians).sin_(), self._mix)[..., 0]

        voiced = (pitch > shape.threshold).to(pitch.dtype)
        level = voiced * (shape.voiced_noise - shape.amplitude / 3) + shape.amplitude / 3
        noise = F.embedding(F.embedding(frames, self._noise_rows)[..., 0], self._noise)
        wave = self._reflected(torch.addcmul(noise * level + self._bias, sines, voiced).tanh_() * sounding, sounding)
        half, size = shape.n_fft // 2, shape.frame_samples
        return self._stft(
            wave.flatten(1)[:, size - half + shape.hop : (count + 1) * size + half], self._basis, shape.hop
        )

    def _reflected(self, wave: Tensor, sounding: Tensor) -> Tensor:
        """Mirrors the first and the last samples of the speech into the silent frames beside it."""
        half, rest = self._shape.n_fft // 2, self._shape.frame_samples - self._shape.n_fft // 2
        before = F.pad(wave[:, 1:, 1 : half + 1].flip(2), (rest, 0, 0, 1))
        after = F.pad(wave[:, :-1, -half - 1 : -1].flip(2), (0, rest, 1, 0))
        return torch.addcmul(wave, before + after, 1 - sounding)


def _shifted(x: Tensor, frames: int) -> Tensor:
    """x (batch, n, 1) delayed by one frame, or advanced by one, with a zero in the free place."""
    return F.pad(x[:, :-1], (0, 0, 1, 0)) if frames > 0 else F.pad(x[:, 1:], (0, 0, 0, 1))
