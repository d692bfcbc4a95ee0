"""Builds the talker's inputs for each slot: its prompt, its sampling settings and its noise."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_tts.graph import Buckets, GraphPool
from npu_tts.layers.sampler import IDLE, Draws, Sampling, pack
from npu_tts.models.decoder import Decoder
from npu_tts.models.qwen3_tts import tensors
from npu_tts.models.qwen3_tts.clips import check_codes
from npu_tts.models.qwen3_tts.codec import Codec
from npu_tts.models.qwen3_tts.config import read_config
from npu_tts.models.qwen3_tts.prompt import Qwen3Prompt
from npu_tts.models.qwen3_tts.talker import MIN_FRAMES, Talker
from npu_tts.models.stages import PromptChunk, Row, Stream
from npu_tts.ops import Target


class _Notes(NamedTuple):
    first: Draws  # for a frame's first code
    rest: Draws
    text: np.ndarray  # (positions,)
    rows: np.ndarray  # (positions, groups), of the codec table
    speaker: np.ndarray  # (width,)


class Qwen3Decoder(Decoder):
    def __init__(
        self, folder: Path, target: Target, pool: GraphPool, buckets: Buckets, lora: str | None = None
    ) -> None:
        self._config = config = read_config(folder)
        model, codec = tensors.open_talker(folder, config, lora), tensors.open_codec(folder, config)
        vocoder = Codec(target, config.codec, codec, buckets)  # built first, because it needs large temporary tensors
        talker = Talker(target, config, model, buckets)
        del model, codec  # unmaps the files before the warm-up needs the memory
        super().__init__(talker, vocoder, pool, buckets)

    def _start(self, slot: int, prompt: Qwen3Prompt) -> Stream:
        config, noise = self._config, np.random.default_rng(prompt.seed % 2**64)
        rows = np.full((prompt.length, config.groups), config.blank_row, np.int64)
        for place, given in zip(rows, prompt.codec_rows, strict=True):
            place[: len(given)] = given
        speaker = np.zeros(config.talker.width, np.float32)
        speaker[:] = prompt.speaker or 0
        first, rest = (Draws(Sampling(**each), noise) for each in (prompt.first_sampling, prompt.rest_sampling))
        text = np.full(prompt.length, config.tokens.text_pad, np.int64)
        text[: len(prompt.text_ids)] = prompt.text_ids[: prompt.length]
        return Stream(prompt, noise, np.array(prompt.ref_codes), notes=_Notes(first, rest, text, rows, speaker))

    def _prompt_bytes(self, stream: Stream, span: slice) -> bytes:
        notes = stream.notes
        return b"".join(part.tobytes() for part in (notes.text[span], notes.rows[span], notes.speaker))

    def _prefill_inputs(self, chunks: list[PromptChunk], size: int) -> tuple[Tensor, ...]:
        config = self._config
        text = np.full((len(chunks), size), config.tokens.text_pad, np.int64)
        rows = np.full((len(chunks), size, config.groups), config.blank_row, np.int64)
        speakers = np.zeros((len(chunks), config.talker.width), np.float32)
        for index, chunk in enumerate(chunks):
            if chunk.stream:
                notes, given = chunk.stream.notes, chunk.stream.notes.rows[chunk.span]
                text[index, : chunk.size], speakers[index] = notes.text[chunk.span], notes.speaker
                rows[index, : chunk.size] = given + index * (given > config.blank_row)  # its own speaker's row
        return tuple(map(torch.from_numpy, (text, rows, speakers)))

    def _frame_inputs(self, rows: list[Row]) -> tuple[Tensor, ...]:
        control, pad = [], self._config.tokens.text_pad
        for slot, stream, frame, position in rows:
            text = stream.prompt.text_ids if stream else ()
            control.append((slot, position, text[position] if position < len(text) else pad, frame >= MIN_FRAMES))
        return (
            torch.from_numpy(np.array(control, np.int64).T),
            pack([row.stream.notes.first if row.stream else IDLE for row in rows]),
            pack([row.stream.notes.rest if row.stream else IDLE for row in rows], self._config.groups - 1),
        )

    def _spoken(self, stream: Stream, frames: np.ndarray, status: np.ndarray) -> int | None:
        ends = np.flatnonzero(frames[:, 0] == self._config.tokens.eos)
        return int(ends[0]) if len(ends) else None

    def decode(self, frames: np.ndarray) -> np.ndarray:
        check_codes(frames, self._config)
        return super().decode(frames)
