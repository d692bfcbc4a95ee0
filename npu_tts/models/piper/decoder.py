"""Piper's three stages: the prompt gives durations, the chunk stage runs the flow, and HiFi-GAN makes the sound.

A frame is FRAME_STEPS steps of latents. Each step has two more channels: whether it is audible, and the speaker's id.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from npu_tts.errors import InputError
from npu_tts.graph import Buckets, GraphPool
from npu_tts.layers.streaming import StreamState
from npu_tts.models.checkpoint import WITHOUT_WEIGHTS
from npu_tts.models.decoder import Decoder
from npu_tts.models.piper.blank import blank_voice
from npu_tts.models.piper.frontend import PiperPrompt
from npu_tts.models.piper.onnx_file import read_onnx
from npu_tts.models.piper.phonemes import MAX_IDS
from npu_tts.models.piper.voice import FRAME_STEPS, read_voice
from npu_tts.models.probe import choose
from npu_tts.models.stages import Row, Stream
from npu_tts.models.vits.durations import DurationPredictor
from npu_tts.models.vits.encoder import TextEncoder
from npu_tts.models.vits.flow import Flow
from npu_tts.models.vits.hifigan import HifiGan
from npu_tts.models.vits.weights import VitsWeights
from npu_tts.ops import Target

# These parts do not use the model's dtype. Half precision changes durations, and it harms the flow far more than the
# vocoder. `python -m benchmarks.speech --parts` measures both.
DTYPES = {"prompt": torch.float32, "flow": torch.float32}
_AUDIBLE, _SPEAKER = -2, -1


def _at_speed(durations: np.ndarray, speed: float) -> np.ndarray:
    """The step at which each phoneme ends. In faster speech each keeps one step, or sounds would be lost."""
    ends = durations.cumsum(dtype=np.float64)
    kept = (durations > 0).cumsum() * (speed > 1)
    share = max(0, ends[-1] / speed - kept[-1]) / max(1, ends[-1] - kept[-1])
    return kept + np.ceil((ends - kept) * share)


class _PromptStage:
    """Leaves each phoneme's prior on the device, and sends only the durations to the host."""

    lengths: tuple[int, ...] = (64, 128, 256, 512, MAX_IDS)

    def __init__(self, target: Target, read: VitsWeights, slots: int, step_samples: int) -> None:
        self._step_samples = step_samples
        self._encoder, self._durations = TextEncoder(target, read, self.lengths), DurationPredictor(target, read)
        self._phonemes = len(read.arrays["enc_p.emb.weight"])
        self.priors = target.zeros((slots + 1) * MAX_IDS, len(read.arrays["enc_p.proj.bias"]))

    def length(self, prompt: PiperPrompt) -> int:
        return len(prompt.sentences[0])

    def inputs(self, rows: list[Row], length: int) -> tuple[Tensor, ...]:
        """A row with no stream reads every phoneme in turn, which gives the self-check something to compare."""
        places = np.array([[row.slot * MAX_IDS] for row in rows]) + np.arange(length)
        ids, speakers = (places + places // MAX_IDS) % self._phonemes, np.zeros(len(rows), np.int64)
        scale, noise = np.ones((len(rows), length), np.float32), np.zeros((len(rows), length, 2), np.float32)
        for index, stream in enumerate(row.stream for row in rows):
            if stream:
                prompt, count = stream.prompt, self.length(stream.prompt)
                ids[index], scale[index], speakers[index] = 0, 0, prompt.speaker
                ids[index, :count], scale[index, :count] = prompt.sentences[0], prompt.length_scale
                noise[index, :count] = prompt.noise_w * stream.noise.standard_normal((count, 2), np.float32)
        return tuple(map(torch.from_numpy, (places.ravel(), ids, scale, speakers, noise)))

    def __call__(
        self, slots: Tensor, places: Tensor, ids: Tensor, scale: Tensor, speakers: Tensor, noise: Tensor
    ) -> Tensor:
        """scale (batch, length) is the length scale, and 0 for padding. Returns each phoneme's steps."""
        mask = scale.sign()[:, :, None].to(self.priors.dtype)
        states, prior = self._encoder(ids, mask)
        self.priors.index_copy_(0, places, choose("prior", prior * mask).flatten(0, 1))
        logs = self._durations(states, mask, speakers, noise.to(mask.dtype)).float() * mask[:, :, 0]
        return choose("duration", logs, lambda logs: (logs.exp() * scale).ceil())

    def finish(self, stream: Stream, durations: np.ndarray) -> int:
        stream.notes = _at_speed(durations, stream.prompt.speed)
        return int(stream.notes[-1]) * self._step_samples


class _ChunkStage:
    """The host names the phoneme of each step, and the device draws from that phoneme's prior."""

    def __init__(self, target: Target, read: VitsWeights, slots: int, priors: Tensor) -> None:
        self.state, self._priors = StreamState(target, slots), priors
        self._flow = Flow(self.state, read, FRAME_STEPS)
        self.lookahead = self._flow.lookahead // FRAME_STEPS
        self.blank_frame = torch.zeros(FRAME_STEPS, self._flow.channels + 2, dtype=torch.float32)

    def inputs(self, rows: list[Row], count: int) -> tuple[Tensor, ...]:
        steps = np.arange(count * FRAME_STEPS)
        places = np.array([[row.slot * MAX_IDS] for row in rows]) + steps
        audible, speakers = np.ones(places.shape, np.float32), np.zeros(len(rows), np.int64)
        noise = np.zeros((*places.shape, self._flow.channels), np.float32)
        for index, (slot, stream, frame, _) in enumerate(rows):
            if stream and stream.finite:
                phonemes, ends = stream.notes.searchsorted(frame * FRAME_STEPS + steps, "right"), stream.notes
                places[index], audible[index] = slot * MAX_IDS + phonemes.clip(max=len(ends) - 1), phonemes < len(ends)
                speakers[index] = stream.prompt.speaker
                noise[index] = stream.prompt.noise_scale * stream.noise.standard_normal(noise.shape[1:], np.float32)
        return tuple(map(torch.from_numpy, (places.ravel(), audible, speakers, noise)))

    def __call__(
        self, slots: Tensor, frames: None, places: Tensor, audible: Tensor, speakers: Tensor, noise: Tensor
    ) -> Tensor:
        mean, log_scale = self._priors.index_select(0, places).view(*audible.shape, -1).chunk(2, 2)
        latents, mask = self._flow(slots, torch.addcmul(mean, noise, log_scale.exp()), audible, speakers)
        speaker_ids = speakers.float().view(-1, 1, 1).expand_as(mask)
        return torch.cat([(latents * mask).float(), mask.float(), speaker_ids], 2).unflatten(1, (-1, FRAME_STEPS))


class _Vocoder:
    def __init__(self, target: Target, read: VitsWeights, slots: int, sample_rate: int, speakers: int) -> None:
        self.state, self.sample_rate, self._last_speaker = StreamState(target, slots), sample_rate, speakers - 1
        self._hifigan = HifiGan(self.state, read, FRAME_STEPS)
        self.lookahead = self._hifigan.lookahead // FRAME_STEPS
        self.frame_samples = FRAME_STEPS * self._hifigan.step_samples

    def __call__(self, slots: Tensor, positions: Tensor, frames: Tensor) -> Tensor:
        steps, speakers = frames.flatten(1, 2), frames[:, 0, 0, _SPEAKER].clamp(0, self._last_speaker).long()
        return self._hifigan(slots, steps[:, :, :_AUDIBLE], steps[:, :, _AUDIBLE], speakers).view(*positions.shape, -1)


class PiperDecoder(Decoder):
    def __init__(self, checkpoint: Path, target: Target, pool: GraphPool, buckets: Buckets) -> None:
        if target.int8:
            raise InputError("Piper reads no weight twice in a step, so int8 would gain nothing. Leave it out.")
        voice = read_voice(checkpoint)
        contents = blank_voice(voice) if WITHOUT_WEIGHTS.get() and not voice.file.exists() else read_onnx(voice)
        read, slots = VitsWeights(*contents), buckets.slots
        vocoder = _Vocoder(target, read, slots, voice.sample_rate, max(1, voice.settings.num_speakers))
        prompt, flow = (replace(target, dtype=DTYPES.get(part, target.dtype)) for part in ("prompt", "flow"))
        sentences = _PromptStage(prompt, read, slots, vocoder.frame_samples // FRAME_STEPS)
        latents = _ChunkStage(flow, read, slots, sentences.priors)
        super().__init__(None, vocoder, pool, buckets, prompt_stage=sentences, chunk_stage=latents)

    def _start(self, slot: int, prompt: PiperPrompt) -> Stream:
        return Stream(prompt, np.random.default_rng([prompt.seed % 2**64, prompt.number]))

    def _silent(self, frame: np.ndarray) -> np.ndarray:
        return np.where(np.arange(frame.shape[1]) == frame.shape[1] + _SPEAKER, frame, 0)

    def decode(self, frames: np.ndarray) -> np.ndarray:
        """Leave out the silent steps that pad a sentence's last frame."""
        steps = super().decode(frames).reshape(len(frames), FRAME_STEPS, -1)
        return steps[frames[:, :, _AUDIBLE] > 0].ravel()
