"""Drives the talker and the codec for the engine: which shapes get graphs, and what each slot feeds them."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from npu_tts.graph import Buckets, Graphed, GraphPool
from npu_tts.layers import sampler
from npu_tts.layers.sampler import Sampling
from npu_tts.models.interface import Chunk
from npu_tts.models.qwen3_tts import tensors
from npu_tts.models.qwen3_tts.codec import Codec
from npu_tts.models.qwen3_tts.config import read_config
from npu_tts.models.qwen3_tts.prompt import Qwen3Prompt
from npu_tts.models.qwen3_tts.talker import MIN_FRAMES, Talker
from npu_tts.models.recent import Recent
from npu_tts.ops import Target

# A prompt is read in stretches of the long size. One that fits the short size, as a sentence does, takes that.
_SHORT_PREFILL, _LONG_PREFILL = 64, 256
_VOICES_KEPT = 32
_IDLE = Sampling(temperature=0.0)


@dataclass
class _Stream:
    prompt: Qwen3Prompt
    sampling: tuple[Sampling, Sampling]
    noise: np.random.Generator | None  # None if greedy
    frames: int = 0
    tainted: bool = False


class Qwen3Decoder:
    def __init__(self, folder: Path, target: Target, pool: GraphPool, buckets: Buckets) -> None:
        self._config = config = read_config(folder)
        self._buckets = buckets
        self._streams: dict[int, _Stream] = {}
        self.sample_rate = config.codec.sample_rate
        model, codec = tensors.open_model(folder, config), tensors.open_codec(folder, config)
        self._talker = Talker(target, config, model, buckets)
        self._codec = Codec(target, config.codec, codec, buckets)
        self._silence = self._codec.state.blank()
        self._voices: Recent[Tensor] = Recent(_VOICES_KEPT)

        # A step's frames gather here, by batch size, until the codec takes them.
        chunk = buckets.chunks[-1]
        self._codes = {n: target.zeros(chunk, n, config.groups, dtype=torch.long) for n in buckets.batches}
        self._checksums = {n: target.zeros(chunk, n, dtype=torch.float32) for n in buckets.batches}
        self._capture(pool)

    def _capture(self, pool: GraphPool) -> None:
        """What runs most often asks first, in case graphs are scarce. Large shapes go first to size the pool once."""
        buckets, slot = self._buckets, torch.tensor([0])
        batches, lengths, chunks = (sizes[::-1] for sizes in (buckets.batches, buckets.lengths, buckets.chunks))

        graphed = functools.partial(Graphed, pool=pool)
        idle = {n: self._frame_inputs([*range(n)], self._settings([*range(n)]), 0) for n in batches}
        steps = [(*idle[n], length) for n in batches for length in lengths]
        self._frame = graphed(self._frame_step, steps, name="frame")
        decodes = [self._codec_inputs([*range(n)], frames) for n in batches for frames in chunks]
        self._vocode = graphed(self._codec_step, decodes, name="codec")
        sizes = [(_LONG_PREFILL, length) for length in lengths] + [(_SHORT_PREFILL, lengths[-1])]
        prompts = [(*self._prefill_inputs(0, 0, [0] * n, [], None), length) for n, length in sizes]
        self._prefill = graphed(self._talker.prefill, prompts, name="prefill")
        self._restore = graphed(self._codec.state.restore, [(slot, self._silence)], name="codec reset")
        if self._config.speaker:
            clips = [self._hear_inputs(0, 0, [[0] * self._config.groups] * frames) for frames in chunks]
            self._hear = graphed(self._hear_step, clips, name="codec priming")
            self._snapshot = graphed(self._codec.state.snapshot, [(slot,)], name="codec snapshot")

    # On the device

    def _frame_step(self, index: Tensor, control: Tensor, settings: Tensor, uniform: Tensor, length: int) -> None:
        codes, checksum = self._talker.frame(control, settings, uniform, length)
        self._codes[len(codes)].index_copy_(0, index, codes[None])
        self._checksums[len(codes)].index_copy_(0, index, checksum[None])

    def _codec_step(self, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        batch, frames = positions.shape
        codes = self._codes[batch][:frames]
        return self._codec(slots, positions, codes.transpose(0, 1)), codes, self._checksums[batch][:frames]

    def _hear_step(self, slots: Tensor, positions: Tensor, codes: Tensor) -> None:
        self._codec(slots, positions, codes)

    # On the host

    def join(self, slot: int, prompt: Qwen3Prompt) -> None:
        for start in range(0, prompt.length, _LONG_PREFILL):
            end = min(start + _LONG_PREFILL, prompt.length)
            inputs = self._prefill_inputs(
                slot, start, prompt.text_ids[start:end], prompt.codec_rows[start:end], prompt.speaker
            )
            self._prefill(*inputs, self._buckets.length(end))
        heard = self._silence
        if prompt.ref_codes:
            heard = self._voices.get(np.array(prompt.ref_codes).tobytes(), lambda: self._prime(slot, prompt.ref_codes))
        self._restore(torch.tensor([slot]), heard)
        first, rest = Sampling(**prompt.first_sampling), Sampling(**prompt.rest_sampling)
        noise = None if first.greedy and rest.greedy else np.random.default_rng(prompt.seed % 2**64)
        self._streams[slot] = _Stream(prompt, (first, rest), noise)

    def _prime(self, slot: int, codes: list[list[int]]) -> Tensor:
        """The codec's state after it has decoded a reference clip."""
        self._restore(torch.tensor([slot]), self._silence)
        done = 0
        while done < len(codes):
            frames = self._buckets.chunk_within(len(codes) - done)
            self._hear(*self._hear_inputs(slot, done, codes[done : done + frames]))
            done += frames
        return self._snapshot(torch.tensor([slot]))

    def leave(self, slot: int) -> None:
        if self._streams.pop(slot).tainted:
            self._talker.cache.wipe(slot)

    def step(self, frames: int) -> dict[int, Chunk]:
        rows = self._buckets.rows(self._streams)
        settings = self._settings(rows)
        for index in range(frames):  # replays do not block, so the next frame's noise is drawn while this one runs
            inputs = self._frame_inputs(rows, settings, index)
            self._frame(*inputs, self._buckets.length(int(inputs[1][1].max()) + 1))
        audio, codes, checksums = (t.numpy() for t in self._vocode.fetch(*self._codec_inputs(rows, frames)))

        chunks = {}
        for row, (slot, stream) in enumerate(self._streams.items()):
            ends = np.flatnonzero(codes[:, row, 0] == self._config.tokens.eos)
            kept = int(ends[0]) if len(ends) else frames
            sound = np.isfinite(checksums[:, row])
            finite = bool(sound[: kept + 1].all() and np.isfinite(audio[row, :kept]).all())
            chunks[slot] = Chunk(audio[row, :kept].clip(-1, 1), ended=kept < frames, finite=finite)
            stream.tainted |= not sound.all()
            stream.frames += frames
        return chunks

    def _settings(self, rows: list[int]) -> Tensor:
        pairs = [self._streams[slot].sampling if slot in self._streams else (_IDLE, _IDLE) for slot in rows]
        return torch.stack([sampler.pack(column) for column in zip(*pairs, strict=True)])

    def _frame_inputs(self, rows: list[int], settings: Tensor, index: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Idle slots pad the batch. They work at position 0, which their next prefill overwrites."""
        control, pad = [], self._config.tokens.text_pad
        uniform = np.zeros((len(rows), self._talker.noise_width), np.float32)
        for slot, noise in zip(rows, uniform, strict=True):
            stream = self._streams.get(slot)
            if stream is None:
                control.append((slot, 0, pad, 0))
                continue
            frame, text = stream.frames + index, stream.prompt.text_ids
            at = stream.prompt.length + frame
            # A full slot may be carried to the end of a step. The engine drops those frames.
            position = min(at, self._buckets.capacity - 1)
            control.append((slot, position, text[at] if at < len(text) else pad, frame >= MIN_FRAMES))
            if stream.noise:
                stream.noise.random(out=noise, dtype=np.float32)
        return torch.tensor([index]), torch.tensor(control).T, settings, torch.from_numpy(uniform)

    def _codec_inputs(self, rows: list[int], frames: int) -> tuple[Tensor, Tensor]:
        heard = {slot: len(stream.prompt.ref_codes) + stream.frames for slot, stream in self._streams.items()}
        return torch.tensor(rows), torch.tensor([[heard.get(slot, 0)] for slot in rows]) + torch.arange(frames)

    def _hear_inputs(self, slot: int, start: int, codes: list[list[int]]) -> tuple[Tensor, Tensor, Tensor]:
        return torch.tensor([slot]), torch.arange(start, start + len(codes))[None], torch.tensor([codes])

    def _prefill_inputs(
        self, slot: int, start: int, text: list[int], rows: list[list[int]], speaker: list[float] | None
    ) -> tuple[Tensor, ...]:
        config = self._config
        size = _SHORT_PREFILL if start + len(text) <= _SHORT_PREFILL else _LONG_PREFILL
        padded = np.full((1, size, config.groups), config.blank_row, np.int64)
        for place, given in zip(padded[0], rows, strict=False):
            place[: len(given)] = given
        return (
            torch.tensor([slot]),
            torch.arange(start, start + size)[None],
            torch.tensor([text + [config.tokens.text_pad] * (size - len(text))]),
            torch.from_numpy(padded),
            torch.tensor([len(text) - 1]),
            torch.tensor(speaker or [0.0] * config.talker.width, dtype=torch.float32),
        )
