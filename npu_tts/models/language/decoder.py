"""A language model as a port with no vocoder: each frame is one token."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from npu_tts.errors import InputError
from npu_tts.graph import Buckets, GraphPool
from npu_tts.layers.sampler import Sampling
from npu_tts.models.decoder import Decoder
from npu_tts.models.interface import Family, Prompt
from npu_tts.models.language.checkpoint import open_weights, read_config
from npu_tts.models.language.model import Backbone, Head
from npu_tts.models.lora import find_adapter
from npu_tts.models.stages import PromptChunk, Row, Stream
from npu_tts.ops import Target


@dataclass(frozen=True, eq=False)
class TokenPrompt(Prompt):
    embeddings: Tensor  # (positions, width), on the host
    seen: Sequence[int]  # the choices that the prompt holds, for the repetition penalty
    sampling: Sampling
    min_tokens: int

    def check_fits(self, capacity: int) -> None:
        if self.length + self.runaway_frames > capacity:
            raise InputError(
                f"A slot holds {capacity:,} positions: too few for a prompt of {self.length:,} and "
                f"{self.runaway_frames:,} more. Ask for less, or raise the maximum length."
            )


class LanguageDecoder(Decoder):
    """It chooses among the rows of `head`, or else among `tokens` of the checkpoint, or else among all its tokens.

    `stops` and the tokens that it makes are indices into those choices.
    """

    step_name = "token"

    def __init__(
        self,
        folder: Path,
        target: Target,
        pool: GraphPool,
        buckets: Buckets,
        stops: Sequence[int],
        tokens: Tensor | None = None,
        head: Head | None = None,
        lora: str | None = None,
    ) -> None:
        config, self._stops = read_config(folder), list(stops)
        read = open_weights(folder, config, find_adapter(lora, folder))
        head = head or Head.of(config, read, tokens)
        allowed = torch.ones(2, len(head.weight), dtype=torch.bool)  # before `min_tokens`, and after
        allowed[0, self._stops] = False
        self.backbone, self.title = Backbone(target, config, read, buckets, head, allowed), config.title
        del read, head  # the captures need their memory
        super().__init__(self.backbone, None, pool, buckets)

    def _start(self, slot: int, prompt: TokenPrompt) -> Stream:
        return Stream(
            prompt, None, notes=self.backbone.start(prompt.embeddings, prompt.seen, prompt.sampling, prompt.seed)
        )

    def _prompt_bytes(self, stream: Stream, span: slice) -> bytes:
        return self.backbone.prompt_bytes(stream, span)

    def _prefill_inputs(self, chunks: list[PromptChunk], size: int) -> tuple[Tensor, ...]:
        return self.backbone.prefill_inputs(chunks, size)

    def _frame_inputs(self, rows: list[Row]) -> tuple[Tensor, ...]:
        return self.backbone.inputs(
            rows, [bool(row.stream and row.frame >= row.stream.prompt.min_tokens) for row in rows]
        )

    def _spoken(self, stream: Stream, frames: np.ndarray, status: np.ndarray) -> int | None:
        stopped = np.isin(frames, self._stops)
        return int(stopped.argmax()) if stopped.any() else None


FAMILY = Family(
    name="language",
    title="A language model",
    decoder=LanguageDecoder,
    prompt=TokenPrompt,
    decoder_options=("stops", "tokens", "head", "lora"),
)
