"""A decoder for a token loop whose vocoder looks far ahead. `layers/lookahead.py` builds such a vocoder."""

import numpy as np
import torch
from torch import Tensor

from npu_tts.graph import Buckets, Graphed, GraphPool
from npu_tts.models.decoder import Decoder
from npu_tts.models.stages import FrameModel, Vocoder
from npu_tts.tracing import stage


class LookaheadDecoder(Decoder):
    """The sound that is still in the vocoder at the end comes out in one call, so the loop takes no step for it.

    A prompt's `lead` is the lookahead, plus any frames that come before the speech. The frames that the model makes
    before and after its speech must be silent ones.
    """

    def __init__(self, model: FrameModel, vocoder: Vocoder, pool: GraphPool, buckets: Buckets) -> None:
        super().__init__(model, vocoder, pool, buckets)
        self._drain = Graphed(
            vocoder, [self._drain_inputs(0, model.blank_frame.numpy())], pool=pool, name="vocoder tail"
        )

    @stage("vocoder")
    def _with_tail(self, slot: int, audio: np.ndarray, last: np.ndarray) -> np.ndarray:
        return np.concatenate([audio, self._drain.fetch(*self._drain_inputs(slot, last))[0].numpy()])

    def _drain_inputs(self, slot: int, last: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        silence, late = torch.tensor(self._silent(last)).to(self._blank_latent.dtype), self._vocoder_lookahead
        return torch.tensor([slot]), torch.arange(late)[None], silence.expand(1, late, *silence.shape)
