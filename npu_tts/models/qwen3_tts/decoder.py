"""Builds the talker's inputs for each slot: its prompt, its sampling settings and its noise."""

import functools
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from npu_tts.graph import Buckets, Graphed, GraphPool
from npu_tts.graph.buckets import PrefillChunk
from npu_tts.layers import sampler
from npu_tts.layers.sampler import Sampling
from npu_tts.models.decoder import Decoder
from npu_tts.models.qwen3_tts import tensors
from npu_tts.models.qwen3_tts.clips import check_codes
from npu_tts.models.qwen3_tts.codec import Codec
from npu_tts.models.qwen3_tts.config import read_config
from npu_tts.models.qwen3_tts.prompt import Qwen3Prompt
from npu_tts.models.qwen3_tts.talker import MIN_FRAMES, Talker
from npu_tts.models.stages import Row, Stream
from npu_tts.ops import Target

_IDLE = Sampling(temperature=0.0)


@functools.lru_cache(1)
def _packed(settings: tuple[tuple[Sampling, Sampling], ...]) -> Tensor:
    """The result is cached, because it changes only when a request starts or ends."""
    return torch.stack([sampler.pack(column) for column in zip(*settings, strict=True)])


class Qwen3Decoder(Decoder):
    def __init__(
        self, folder: Path, target: Target, pool: GraphPool, buckets: Buckets, lora: str | None = None
    ) -> None:
        self._config = config = read_config(folder)
        model, codec = tensors.open_talker(folder, config, lora), tensors.open_codec(folder, config)
        vocoder = Codec(target, config.codec, codec, buckets)  # built first, because it needs large temporary tensors
        self._talker = Talker(target, config, model, buckets)
        self._sampling: dict[int, tuple[Sampling, Sampling]] = {}  # by slot: for the first code, and for the rest
        del model, codec  # unmaps the files before the warm-up needs the memory
        super().__init__(self._talker, vocoder, pool, buckets)

    def _capture_prefill(self, pool: GraphPool) -> None:
        examples = [self._prefill_inputs(0, chunk, [], [], None) for chunk in self._buckets.prefill_shapes()]
        self._prefill = Graphed(self._talker.prefill, examples, pool=pool, name="prefill")

    def _start(self, slot: int, prompt: Qwen3Prompt) -> Stream:
        for chunk in self._buckets.prefill_chunks(prompt.length):
            text, rows = prompt.text_ids[chunk.span], prompt.codec_rows[chunk.span]
            self._prefill(*self._prefill_inputs(slot, chunk, text, rows, prompt.speaker))
        self._sampling[slot] = first, rest = Sampling(**prompt.first_sampling), Sampling(**prompt.rest_sampling)
        noise = None if first.greedy and rest.greedy else np.random.default_rng(prompt.seed % 2**64)
        return Stream(prompt, noise, np.array(prompt.ref_codes))

    def _prefill_inputs(
        self, slot: int, chunk: PrefillChunk, text: list[int], rows: list[list[int]], speaker: list[float] | None
    ) -> tuple[Tensor | int, ...]:
        config = self._config
        padded = np.full((1, chunk.size, config.groups), config.blank_row, np.int64)
        for place, given in zip(padded[0], rows, strict=False):
            place[: len(given)] = given
        return (
            *chunk.placement(slot),
            torch.tensor([text + [config.tokens.text_pad] * (chunk.size - len(text))]),
            torch.from_numpy(padded),
            torch.tensor(speaker or [0.0] * config.talker.width, dtype=torch.float32),
            chunk.length,
        )

    def _frame_inputs(self, rows: list[Row]) -> tuple[Tensor, ...]:
        control, settings = [], []
        uniform = np.zeros((len(rows), self._talker.noise_width), np.float32)
        for (slot, stream, frame, position), noise in zip(rows, uniform, strict=True):
            text = stream.prompt.text_ids if stream else ()
            token = text[position] if position < len(text) else self._config.tokens.text_pad
            control.append((slot, position, token, frame >= MIN_FRAMES))
            settings.append(self._sampling[slot] if stream else (_IDLE, _IDLE))
            if stream and stream.noise:
                stream.noise.random(out=noise, dtype=np.float32)
        return torch.tensor(control).T, _packed(tuple(settings)), torch.from_numpy(uniform)

    def _spoken(self, stream: Stream, frames: np.ndarray, status: np.ndarray) -> int | None:
        ends = np.flatnonzero(frames[:, 0] == self._config.tokens.eos)
        return int(ends[0]) if len(ends) else None

    def decode(self, slot: int, frames: np.ndarray) -> np.ndarray:
        check_codes(frames, self._config)
        return super().decode(slot, frames)
