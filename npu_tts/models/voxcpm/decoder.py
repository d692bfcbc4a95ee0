"""Builds VoxCPM's inputs for each slot: its prompt, its guidance and its noise."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from npu_tts.errors import InputError
from npu_tts.graph import Buckets, Graphed, GraphPool
from npu_tts.models.decoder import Decoder
from npu_tts.models.stages import PromptChunk, Row, Stream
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

    def _capture_more(self, pool: GraphPool) -> None:
        block = torch.arange(CLIP_BLOCK), self._vox.blank_frame.expand(CLIP_BLOCK, -1, -1)
        self._embed = Graphed(self._vox.embed_clip, [block], pool=pool, name="clip embedding")

    def _start(self, slot: int, prompt: VoxPrompt) -> Stream:
        """The stream's notes are its tokens and its patches, both by position."""
        tokens = np.array(prompt.tokens, np.int64)
        patches = np.zeros((prompt.length, *self._vox.blank_frame.shape), np.float32)
        patches[tokens == AUDIO] = prompt.patches
        noise = torch.Generator().manual_seed(prompt.seed % 2**64)
        stream = Stream(prompt, noise, prompt.patches[:0], notes=(tokens, patches))
        for _ in range(prompt.drawn):
            self._draw(stream)
        if tokens[-1] == AUDIO:
            stream.context = prompt.patches[-_CONTEXT_PATCHES[self._config.version] :]
        return stream

    def _prompt_bytes(self, stream: Stream, span: slice) -> bytes:
        return b"".join(part[span].tobytes() for part in stream.notes)

    def _prefill_inputs(self, chunks: list[PromptChunk], size: int) -> tuple[Tensor, ...]:
        """This also embeds the chunks' patches. Text needs no encoder."""
        tokens = np.zeros((len(chunks), size), np.int64)
        patches = np.zeros((len(chunks), size, *self._vox.blank_frame.shape), np.float32)
        for row, chunk in enumerate(chunks):
            if chunk.stream:
                tokens[row, : chunk.size], patches[row, : chunk.size] = (
                    part[chunk.span] for part in chunk.stream.notes
                )
        audio, by_place = tokens == AUDIO, torch.from_numpy(patches).flatten(0, 1)
        places = torch.from_numpy(np.flatnonzero(audio))
        for block in places.split(CLIP_BLOCK) if len(places) else ():
            spare = torch.arange(CLIP_BLOCK - len(block))
            self._embed(torch.cat([block, self._vox.spare_place + spare]), by_place[torch.cat([block, 0 * spare])])
        previous = np.stack([row[chunk.size - 1] for row, chunk in zip(patches, chunks, strict=True)])
        return tuple(map(torch.from_numpy, (tokens.clip(min=0), audio[:, :, None], previous)))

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
