"""Spark-TTS on the device. Each step of the language model sets one code of a slot's frame, which the vocoder reads."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_tts.graph import Buckets, GraphPool
from npu_tts.layers.sampler import Sampling
from npu_tts.models import language
from npu_tts.models.language import Backbone, Head
from npu_tts.models.lookahead import LookaheadDecoder
from npu_tts.models.lora import Adapter, find_adapter
from npu_tts.models.spark_tts.choices import Choices
from npu_tts.models.spark_tts.clips import check_codes
from npu_tts.models.spark_tts.config import Config, codec_folder, read_config
from npu_tts.models.spark_tts.layout import language_folder
from npu_tts.models.spark_tts.prompt import KINDS, SPEECH, VOICE, SparkPrompt
from npu_tts.models.spark_tts.tensors import open_codec
from npu_tts.models.spark_tts.vocoder import BiCodec
from npu_tts.models.stages import PromptChunk, Row, Stream
from npu_tts.ops import Target


class _TokenLoop:
    """A frame is a semantic code and the voice codes. Each slot keeps its last frame, and a step changes one code."""

    status_width = 1

    def __init__(self, target: Target, folder: Path, config: Config, buckets: Buckets, adapter: Adapter | None) -> None:
        shape = language.read_config(folder)
        self.choices, read = Choices(folder, shape, config), language.open_weights(folder, shape, adapter)
        head = Head.of(shape, read, self.choices.tokens)
        self.backbone = Backbone(target, shape, read, buckets, head, self.choices.allowed)
        self.caches, self.weight_bytes = [self.backbone.cache], self.backbone.weight_bytes
        self.blank_frame = torch.tensor([config.codes] + [0] * config.speaker_encoder.token_num)
        self._codes, self._store = self.choices.codes.float()[:, None].to(target.device), target.store
        self._frames = self.blank_frame.float().repeat(buckets.slots, 1).to(target.device)

    def prefill(self, slots: Tensor, positions: Tensor, last: Tensor, frames: Tensor, *inputs: Any) -> None:
        self.backbone.prefill(slots, positions, last, *inputs)
        self._store(frames, self._frames, slots)

    def frame(self, places: Tensor, control: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
        """`places` (batch, frame width) is True where this step's code goes. The end code is never overwritten."""
        chosen, status = self.backbone.step(control, *inputs)
        before = self._frames.index_select(0, control[0])
        frames = torch.where(places & (before != self.choices.end), self._codes.index_select(0, chosen), before)
        self._store(frames, self._frames, control[0])
        return frames, status


class SparkDecoder(LookaheadDecoder):
    def __init__(
        self, folder: Path, target: Target, pool: GraphPool, buckets: Buckets, lora: str | None = None
    ) -> None:
        codec_root, adapter = codec_folder(folder), find_adapter(lora, folder, language_folder(folder))
        self._config = config = read_config(codec_root)
        # The vocoder always runs in fp32, as in the reference implementation. docs/spark-tts.md gives the reason.
        vocoder = BiCodec(replace(target, dtype=torch.float32), config, open_codec(codec_root, config), buckets.slots)
        self._tokens = _TokenLoop(target, language_folder(folder), config, buckets, adapter)
        super().__init__(self._tokens, vocoder, pool, buckets)

    def _start(self, slot: int, prompt: SparkPrompt) -> Stream:
        """As in the reference implementation, a clip is not the vocoder's context."""
        backbone, choices = self._tokens.backbone, self._tokens.choices
        ids = choices.ids(prompt.tokens())
        reading = backbone.start(backbone.embed(ids), choices.among(ids), Sampling(**prompt.sampling), prompt.seed)
        return Stream(prompt, None, notes=reading)

    def _prefill_inputs(self, chunks: list[PromptChunk], size: int) -> tuple[Tensor, ...]:
        frames = self._tokens.blank_frame.float().repeat(len(chunks), 1)
        for frame, chunk in zip(frames, chunks, strict=True):
            if chunk.stream and chunk.stream.prompt.voice:
                frame[1:] = torch.tensor(chunk.stream.prompt.voice)
        return frames, *self._tokens.backbone.prefill_inputs(chunks, size)

    def _frame_inputs(self, rows: list[Row]) -> tuple[Tensor, ...]:
        rules, places = [], np.zeros((len(rows), len(self._tokens.blank_frame)), bool)
        for (_, stream, frame, _), place in zip(rows, places, strict=True):
            preamble = stream.prompt.preamble() if stream and frame < stream.prompt.lead else ()
            kind = preamble[frame] if frame < len(preamble) else SPEECH
            if kind in (SPEECH, VOICE):
                place[0 if kind == SPEECH else 1 + frame - preamble.index(VOICE)] = True
            rules.append(KINDS.index(kind))
        return torch.from_numpy(places), *self._tokens.backbone.inputs(rows, rules)

    def _spoken(self, stream: Stream, frames: np.ndarray, status: np.ndarray) -> int | None:
        ended = frames[:, 0] == self._tokens.choices.end
        return int(ended.argmax()) if ended.any() else None

    def _silent(self, frame: np.ndarray) -> np.ndarray:
        return np.array([self._config.codes, *frame[1:]])

    def decode(self, frames: np.ndarray) -> np.ndarray:
        if frames.ndim == 2 and frames.shape[1] > 1:  # any other shape is refused below
            check_codes(frames[:, 0], self._config.codes, "The semantic codes")
            check_codes(frames[:, 1:], self._config.voice_codes, "The voice's codes")
        return super().decode(frames)
