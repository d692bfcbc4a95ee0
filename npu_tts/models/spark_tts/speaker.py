"""Computes a clip's voice codes on the host, with ECAPA-TDNN, a perceiver and finite scalar quantisation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.models.checkpoint import Read, pair
from npu_tts.models.clips import mel_filters
from npu_tts.models.spark_tts.config import Config
from npu_tts.models.spark_tts.tensors import ECAPA_DILATIONS, ECAPA_PARTS, PERCEIVER_HEADS, PERCEIVER_LAYERS

_ECAPA, _PERCEIVER = "speaker_encoder.speaker_encoder", "speaker_encoder.perceiver_sampler"


def voice_codes(config: Config, read: Read, wave: Tensor) -> Tensor:
    """(time,) to (tokens,). A short clip is repeated."""
    hop = config.latent_hop_length
    length = int(config.sample_rate * config.ref_segment_duration) // hop * hop
    features = _ecapa(read, _mel(config, wave.repeat(length // len(wave) + 1)[:length])[None])[0].T
    latents = F.linear(_perceive(read, features), *pair(read, "speaker_encoder.quantizer.project_in"))

    levels = torch.tensor(config.speaker_encoder.fsq_levels)
    half, offset = (levels - 1) * 1.001 / 2, (levels % 2 == 0) / 2
    digits = ((latents + (offset / half).atanh()).tanh() * half - offset).round().long() + levels // 2
    return (digits * (levels.cumprod(0) // levels)).sum(1)


def _mel(config: Config, wave: Tensor) -> Tensor:
    """Magnitudes, with no logarithm."""
    mel = config.mel_params
    bank = mel_filters(mel.n_fft, mel.num_mels, mel.mel_fmin, mel.mel_fmax or mel.sample_rate // 2, mel.sample_rate)
    window = torch.hann_window(mel.win_length)
    spectrum = torch.stft(wave, mel.n_fft, mel.hop_length, mel.win_length, window, return_complex=True)
    return bank @ spectrum.abs()


def _ecapa(read: Read, x: Tensor) -> Tensor:
    """(1, mels, time) to (1, channels, time). Only training uses the pooled output."""

    def unit(x: Tensor, conv: str, norm: str, dilation: int = 1) -> Tensor:
        x = F.conv1d(x, *pair(read, conv), padding="same", dilation=dilation).relu()
        return F.batch_norm(x, read(f"{norm}.running_mean"), read(f"{norm}.running_var"), *pair(read, norm))

    x, depths = unit(x, f"{_ECAPA}.layer1.conv", f"{_ECAPA}.layer1.bn"), []
    for dilation in ECAPA_DILATIONS:
        block = f"{_ECAPA}.layer{dilation}.se_res2block"
        parts = list(unit(x, f"{block}.0.conv", f"{block}.0.bn").chunk(ECAPA_PARTS, 1))
        for i in range(ECAPA_PARTS - 1):
            summed = parts[i] + parts[i - 1] if i else parts[i]
            parts[i] = unit(summed, f"{block}.1.convs.{i}", f"{block}.1.bns.{i}", dilation)
        branch = unit(torch.cat(parts, 1), f"{block}.2.conv", f"{block}.2.bn")
        squeezed = F.linear(branch.mean(2), *pair(read, f"{block}.3.linear1")).relu()
        x = x + branch * F.linear(squeezed, *pair(read, f"{block}.3.linear2")).sigmoid()[..., None]
        depths.append(x)
    return F.conv1d(torch.cat(depths, 1), *pair(read, f"{_ECAPA}.conv")).relu()


def _perceive(read: Read, features: Tensor) -> Tensor:
    """(time, channels) to (tokens, width). The latents attend to themselves as well."""
    context, x = F.linear(features, *pair(read, f"{_PERCEIVER}.proj_context")), read(f"{_PERCEIVER}.latents")
    for layer in (f"{_PERCEIVER}.layers.{i}" for i in range(PERCEIVER_LAYERS)):
        to_q, to_kv, to_out = (read(f"{layer}.0.to_{part}.weight") for part in ("q", "kv", "out"))
        qkv = F.linear(x, to_q), *F.linear(torch.cat([x, context]), to_kv).chunk(2, 1)
        q, k, v = (each.unflatten(1, (PERCEIVER_HEADS, -1)).transpose(0, 1) for each in qkv)
        x = x + F.linear(F.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1), to_out)
        value, gate = F.linear(x, *pair(read, f"{layer}.1.0")).chunk(2, 1)
        x = x + F.linear(value * F.gelu(gate), *pair(read, f"{layer}.1.2"))
    return F.normalize(x) * x.shape[1] ** 0.5 * read(f"{_PERCEIVER}.norm.gamma")
