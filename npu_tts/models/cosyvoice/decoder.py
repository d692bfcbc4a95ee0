"""CosyVoice on the device: it builds the language model, the flow and HiFT, and passes them to `FlowDecoder`."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from npu_tts.errors import InputError
from npu_tts.graph import Buckets, GraphPool
from npu_tts.layers.hift import Hift
from npu_tts.layers.sampler import Sampling
from npu_tts.layers.slot_samplers import RepetitionAwareSampler
from npu_tts.layers.streaming import StreamState
from npu_tts.models import language
from npu_tts.models.checkpoint import Read
from npu_tts.models.cosyvoice import FLOW_STEPS, MORE_PAGES, PAGES_A_SLOT, PORT, layout, tensors, times
from npu_tts.models.cosyvoice.config import (
    BLOCK,
    FRAMES_A_TOKEN,
    LOOKAHEAD,
    MELS,
    MOST_TOKENS,
    Config,
    Dit,
    read_config,
)
from npu_tts.models.cosyvoice.dit import DitEstimator
from npu_tts.models.cosyvoice.encoder import CONDITIONS, Encoder
from npu_tts.models.cosyvoice.prompt import CosyPrompt
from npu_tts.models.cosyvoice.unet import UNetEstimator
from npu_tts.models.flow import FlowDecoder, FlowModel, FlowRoom, Utterance
from npu_tts.models.language.model import STAGE, Backbone, Head
from npu_tts.models.stages import PromptChunk, Row, Stream
from npu_tts.ops import Target
from npu_tts.options import mismatch

# Version 3's tokens for silence and breath. The reference implementation drops those after the fifth in a row.
PAUSE_TOKENS, _LONGEST_PAUSE = frozenset({1, 2, 28, 29, 55, 248, 494, 2241, 2242, 2322, 2323}), 5
_NOISE_FRAMES = 15_000  # the reference's flow starts from this much noise, which it draws once with the seed 0
_MAY_END, _MUST_GO_ON = 0, 1


def build_flow(target: Target, config: Config, read: Read, room: FlowRoom) -> FlowModel:
    def whole(name: str) -> Tensor:
        return read(name).float()

    def part(name: str) -> Tensor:
        return whole(tensors.ESTIMATOR + name)

    solver, net = config.flow.decoder.cfm_params.content, config.flow.decoder.estimator
    schedule = times.schedule(solver.t_scheduler, room.steps)
    noise = torch.randn(MELS, _NOISE_FRAMES, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    return FlowModel(
        room=room,
        encoder=Encoder(target, config, whole, room),
        estimator=(
            DitEstimator(target, net, part, room, schedule)
            if isinstance(net, Dit)
            else UNetEstimator(target, net, part, room, schedule)
        ),
        conditions=CONDITIONS,
        noise=noise[:, : room.buckets.capacity].T,
        times=schedule,
        guidance=solver.inference_cfg_rate,
        ratio=FRAMES_A_TOKEN,
        lookahead=LOOKAHEAD,
    )


def build_vocoder(target: Target, config: Config, read: Read, slots: int) -> Hift:
    """It is always in fp32, as in the reference implementation: its phase adds up any error of the pitch."""
    state, frames = StreamState(replace(target, dtype=torch.float32), slots), FRAMES_A_TOKEN * (MOST_TOKENS + 3 * BLOCK)
    layer, shape = partial(tensors.hift_layer, read), config.hift.shape()
    return Hift(state, shape, layer, lambda name: read(f"{name}.alpha").float(), frames, FRAMES_A_TOKEN)


class CosyDecoder(FlowDecoder):
    def __init__(
        self, folder: Path, target: Target, pool: GraphPool, buckets: Buckets, flow_steps: int = FLOW_STEPS
    ) -> None:
        if wanted := mismatch((PORT.options or {})["flow_steps"], flow_steps):
            raise InputError(f"flow_steps must be {wanted}, not {flow_steps!r}.")
        if target.int8:
            raise InputError(
                "CosyVoice's flow multiplies too many rows for int8 weights to gain anything. Leave it out."
            )
        self._config = config = read_config(folder)
        self.title, qwen = f"CosyVoice {config.version}", language.read_config(folder / layout.LANGUAGE)
        llm = tensors.open_llm(folder, config, qwen)
        flow, hift = tensors.open_flow(folder, config), tensors.open_hift(folder, config)

        self._speech = speech = llm("speech_embedding.weight").to(target.dtype, copy=True)
        third, ras = config.version == 3, config.llm.sampling
        self._opening = (
            speech[[config.codes, config.codes + 2]] if third else llm("llm_embedding.weight").to(target.dtype)
        )
        head = Head(llm("llm_decoder.weight"), speech, None if third else llm("llm_decoder.bias"))
        allowed = torch.arange(config.choices) < torch.tensor([[config.choices], [config.codes]])
        sampler = RepetitionAwareSampler(
            target, STAGE, config.choices, buckets.slots, ras.win_size, ras.win_size * ras.tau_r
        )
        self._backbone = Backbone(target, qwen, lambda name: llm(tensors.QWEN + name), buckets, head, allowed, sampler)

        pages = (PAGES_A_SLOT * buckets.batch_size + MORE_PAGES) * FLOW_STEPS // max(flow_steps, FLOW_STEPS)
        room = FlowRoom.of(
            buckets, FRAMES_A_TOKEN * min(buckets.capacity, MOST_TOKENS), pages, flow_steps, FRAMES_A_TOKEN * BLOCK
        )
        vocoder = build_vocoder(target, config, hift, buckets.slots)
        super().__init__(self._backbone, build_flow(target, config, flow, room), vocoder, target, pool, buckets)

    def _start(self, slot: int, prompt: CosyPrompt) -> Stream:
        spoken = self._speech[torch.tensor(prompt.tokens[: len(prompt.tokens) * prompt.continues])]
        embeddings = torch.cat([self._opening[:1], self._backbone.embed(prompt.text), self._opening[1:], spoken])
        return Stream(
            prompt, None, notes=self._backbone.start(embeddings, (), Sampling(**prompt.sampling), prompt.seed)
        )

    def _prefill_inputs(self, chunks: list[PromptChunk], size: int) -> tuple[Tensor, ...]:
        return self._backbone.prefill_inputs(chunks, size)

    def _frame_inputs(self, rows: list[Row]) -> tuple[Tensor, ...]:
        early = (row.stream and row.frame < row.stream.prompt.fewest_frames for row in rows)
        return self._backbone.inputs(rows, [_MUST_GO_ON if each else _MAY_END for each in early])

    def _spoken(self, stream: Stream, frames: np.ndarray, status: np.ndarray) -> int | None:
        ended = frames >= self._config.codes
        return int(ended.argmax()) if ended.any() else None

    def _clip(self, prompt: CosyPrompt) -> tuple[list[int], bytes]:
        return prompt.tokens.tolist(), prompt.mel.tobytes() + prompt.speaker.tobytes()

    def _is_causal(self, prompt: CosyPrompt) -> bool:
        return prompt.causal

    def _keeps(self, utterance: Utterance, token: int) -> bool:
        pausing = self._config.version == 3 and token in PAUSE_TOKENS
        utterance.notes = (utterance.notes or 0) + 1 if pausing else 0
        return utterance.notes <= _LONGEST_PAUSE
