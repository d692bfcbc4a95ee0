"""The decoder of a model whose vocoder needs later frames to sound one. `layers/lookahead.py` builds such a vocoder."""

from abc import abstractmethod
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from npu_tts.graph import Buckets, Graphed, GraphPool
from npu_tts.models.decoder import Decoder, FrameModel, Stream, Vocoder
from npu_tts.profiler import stage


class LateVocoder(Vocoder, Protocol):
    lookahead: int  # each call gives the sound of the frames that came this many before its own


class LookaheadDecoder(Decoder):
    """A prompt's `lead` is the lookahead, plus any frames that come before the speech.

    The frames that the model makes before and after its speech must be silent ones. The sound that is still in the
    vocoder at the end comes out in one call, so the model takes no step for it.
    """

    def __init__(self, model: FrameModel, vocoder: LateVocoder, pool: GraphPool, buckets: Buckets) -> None:
        super().__init__(model, vocoder, pool, buckets)
        self._ahead, self._blank = vocoder.lookahead, model.blank_frame.numpy()
        self._held: dict[int, np.ndarray] = {}  # by slot: the frames that have yet to sound
        self._drain = Graphed(vocoder, [self._drain_inputs(0, self._blank)], pool=pool, name="vocoder tail")

    @abstractmethod
    def _silent(self, frame: np.ndarray) -> np.ndarray:
        """A frame to follow `frame`, which is the last of a speech or later."""

    def join(self, slot: int, prompt: Any) -> None:
        super().join(slot, prompt)
        self._held[slot] = np.stack([self._blank] * self._ahead)

    def decode(self, slot: int, frames: np.ndarray) -> np.ndarray:
        audio = np.concatenate([super().decode(slot, frames), self._tail(slot, frames[-1]).ravel().clip(-1, 1)])
        return audio[self._ahead * self._vocoder.frame_samples :]

    def _sound(
        self, slot: int, stream: Stream, audio: np.ndarray, frames: np.ndarray, spoken: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        sounded = np.concatenate([self._held[slot], frames])
        self._held[slot] = sounded[len(frames) :]
        if spoken is not None:
            audio = np.concatenate([audio, self._tail(slot, frames[-1])])[: spoken + self._ahead]
        first = max(0, stream.prompt.lead - stream.frames)
        return audio[first:], sounded[first : len(audio)]

    @stage("vocoder")
    def _tail(self, slot: int, last: np.ndarray) -> np.ndarray:
        return self._drain.fetch(*self._drain_inputs(slot, last))[0].numpy()

    def _drain_inputs(self, slot: int, last: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        silence = torch.tensor(self._silent(last)).to(self._model.blank_frame.dtype)
        return torch.tensor([slot]), torch.arange(self._ahead)[None], silence.expand(1, self._ahead, *silence.shape)
