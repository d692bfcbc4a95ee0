"""The three spectrograms of a clip: for the flow, for the speech tokenizer and for the speaker model."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.models.clips import Clip, mel_filters
from npu_tts.models.cosyvoice.config import Mel

MODEL_RATE = 16_000  # of both ONNX models
_CROSSINGS, _ROLLOFF = 6, 0.99
_AT_ONCE = 1 << 21


def resampled(clip: Clip, rate: int) -> Tensor:
    """As torchaudio does, with a short sinc under a Hann window. A sharper filter would change the top bands."""
    wave = torch.tensor(clip.samples)
    if clip.rate == rate:
        return wave
    cutoff = _ROLLOFF * min(1, rate / clip.rate)
    reach, parts = math.ceil(_CROSSINGS / cutoff), []
    windows = F.pad(wave, (reach, reach + 1)).unfold(0, 2 * reach + 2, 1)
    for times in (torch.arange(math.ceil(len(wave) * rate / clip.rate)) * clip.rate).split(_AT_ONCE // reach + 1):
        phases, of_sample = (times % rate).unique(return_inverse=True)
        offsets = ((torch.arange(-reach, reach + 2) - phases[:, None].double() / rate) * cutoff).clamp(
            -_CROSSINGS, _CROSSINGS
        )
        taps = cutoff * offsets.sinc() * (offsets * (math.pi / 2 / _CROSSINGS)).cos() ** 2
        parts.append((windows[times // rate] * taps.float()[of_sample]).sum(1))
    return torch.cat(parts)


def _power(wave: Tensor, n_fft: int, hop: int, width: int, center: bool) -> Tensor:
    window = torch.hann_window(width, dtype=torch.float32)
    return torch.stft(wave, n_fft, hop, width, window, center, return_complex=True).abs() ** 2


def flow_mel(clip: Clip, mel: Mel) -> Tensor:
    """(frames, bands)."""
    wave = F.pad(resampled(clip, mel.sampling_rate)[None], [(mel.n_fft - mel.hop_size) // 2] * 2, "reflect")[0]
    filters = mel_filters(mel.n_fft, mel.num_mels, mel.fmin, mel.fmax or mel.sampling_rate / 2, mel.sampling_rate)
    sizes = (_power(wave, mel.n_fft, mel.hop_size, mel.win_size, center=False) + 1e-9).sqrt()
    return (filters @ sizes).clamp(min=1e-5).log().T


def whisper_mel(clip: Clip) -> np.ndarray:
    """(1, 128, frames), as Whisper makes it but with no padding."""
    power = _power(resampled(clip, MODEL_RATE), 400, 160, 400, center=True)[:, :-1]
    logs = (mel_filters(400, 128, 0, MODEL_RATE / 2, MODEL_RATE) @ power).clamp(min=1e-10).log10()
    return ((logs.clamp(min=logs.max() - 8) + 4) / 4)[None].numpy()


def kaldi_fbank(clip: Clip) -> np.ndarray:
    """(1, frames, 80): Kaldi's filter bank with its defaults and no dither, less its mean."""
    from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

    filters = mel_filter_bank(257, 80, 20, MODEL_RATE / 2, MODEL_RATE, None, "kaldi", triangularize_in_mel_space=True)
    framing = {"frame_length": 400, "hop_length": 160, "fft_length": 512, "center": False, "remove_dc_offset": True}
    scale = {"power": 2.0, "mel_filters": filters, "mel_floor": np.finfo(np.float32).eps, "log_mel": "log"}
    window = window_function(400, "povey", periodic=False)
    logs = spectrogram(resampled(clip, MODEL_RATE).numpy(), window, preemphasis=0.97, **framing, **scale).T
    return (logs - logs.mean(0))[None].astype(np.float32)
