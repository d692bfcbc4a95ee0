"""Builds VoxCPM's inputs for each slot: its prompt, its guidance and its noise."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from npu_tts.errors import InputError
from npu_tts.graph import Buckets, Graphed, GraphPool
from npu_tts.graph.buckets import LONG_PREFILL, PrefillChunk
from npu_tts.models.decoder import Decoder
from npu_tts.models.probe import Probed
from npu_tts.models.stages import Row, Stream
from npu_tts.models.voxcpm import tensors
from npu_tts.models.voxcpm.config import read_config
from npu_tts.models.voxcpm.frontend import AUDIO, VoxPrompt
from npu_tts.models.voxcpm.model import CLIP_BLOCK, VoxModel
from npu_tts.models.voxcpm.vae import VaeDecoder
from npu_tts.ops import Target

MIN_FRAMES = 4  # the reference implementation ignores an earlier stop
MAX_FLOW_STEPS = 100
# By version: the patches of a continued clip that the VAE decodes first, as its context.
_CONTEXT_PATCHES = {1: 2, 2: 3}


class VoxDecoder(Decoder):
    def __init__(
        self,
        folder: Path,
        target: Target,
        pool: GraphPool,
        buckets: Buckets,
        flow_steps: int = 10,
        lora: str | None = None,
    ) -> None:
        if not isinstance(flow_steps, int) or not 2 <= flow_steps <= MAX_FLOW_STEPS:
            raise InputError(f"flow_steps must be a whole number from 2 to {MAX_FLOW_STEPS}, not {flow_steps!r}.")
        self._config = config = read_config(folder)
        model, vae = tensors.open_model(folder, config, lora), tensors.open_vae(folder, config)
        # Built first, because it needs large temporary tensors.
        vocoder = VaeDecoder(target, config.vae, vae, buckets.slots, config.patch)
        self._vox = VoxModel(target, config, model, buckets, flow_steps)
        del model, vae  # unmaps the files before the warm-up needs the memory
        super().__init__(self._vox, vocoder, pool, buckets)

    def _capture_prefill(self, pool: GraphPool) -> None:
        blank = self._vox.blank_frame
        examples = [
            self._prefill_inputs(0, chunk, torch.tensor([0]), blank) for chunk in self._buckets.prefill_shapes()
        ]
        self._prefill = Probed(self._vox.prefill, examples, pool=pool, name="prefill")
        block = torch.arange(CLIP_BLOCK), blank.expand(CLIP_BLOCK, -1, -1)
        self._embed = Graphed(self._vox.embed_clip, [block], pool=pool, name="clip embedding")

    def _start(self, slot: int, prompt: VoxPrompt) -> Stream:
        tokens, blank = torch.tensor(prompt.tokens), self._vox.blank_frame
        audio = tokens == AUDIO
        patches = blank.new_zeros(prompt.length + LONG_PREFILL, *blank.shape)  # by position, with room for padding
        patches[: prompt.length][audio] = torch.tensor(prompt.patches)
        for chunk in self._buckets.prefill_chunks(prompt.length):
            for start in range(chunk.span.start, chunk.span.stop, CLIP_BLOCK):
                if audio[start : start + CLIP_BLOCK].any():  # text needs no encoder
                    self._embed(torch.arange(CLIP_BLOCK) + start - chunk.span.start, patches[start:][:CLIP_BLOCK])
            inputs = self._prefill_inputs(slot, chunk, tokens[chunk.span], patches[prompt.length - 1])
            self._prefill.run_for([prompt], *inputs, positions=len(tokens[chunk.span]))

        stream = Stream(prompt, torch.Generator().manual_seed(prompt.seed % 2**64), prompt.patches[:0])
        for _ in range(prompt.drawn):
            self._draw(stream)
        if audio[-1]:
            stream.context = prompt.patches[-_CONTEXT_PATCHES[self._config.version] :]
        return stream

    def _prefill_inputs(
        self, slot: int, chunk: PrefillChunk, tokens: Tensor, previous: Tensor
    ) -> tuple[Tensor | int, ...]:
        padded = torch.cat([tokens, tokens.new_zeros(chunk.size - len(tokens))])[None]
        audio = (padded == AUDIO)[:, :, None]
        return *chunk.placement(slot), padded.clamp(min=0), audio, previous[None], chunk.length

    def _draw(self, stream: Stream) -> Tensor:
        """Draw with channels first, so that a seed gives the same noise as in the reference implementation."""
        return torch.randn(self._vox.blank_frame.T.shape, generator=stream.noise, dtype=torch.float32).T

    def _frame_inputs(self, rows: list[Row]) -> tuple[Tensor, ...]:
        return (
            torch.tensor([(row.slot, row.position) for row in rows]).T,
            torch.tensor([row.stream.prompt.guidance if row.stream else 1.0 for row in rows], dtype=torch.float32),
            torch.stack([self._draw(row.stream) if row.stream else self._vox.blank_frame for row in rows]),
        )

    def _spoken(self, stream: Stream, frames: np.ndarray, status: np.ndarray) -> int | None:
        lengths = np.flatnonzero(status[:, 1] > status[:, 0]) + 1
        return next((int(length) for length in lengths if stream.frames + length >= MIN_FRAMES), None)
