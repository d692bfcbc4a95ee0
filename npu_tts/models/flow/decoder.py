"""A decoder whose token loop runs ahead of a flow. The flow takes each request's tokens in whole blocks.

A call of the flow costs about as much as 25 tokens, whatever its size. So a stream's tokens wait until its listener is
about to need them, and every request that has a block ready then joins that call.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from npu_tts.errors import InputError
from npu_tts.graph import Buckets, GraphPool
from npu_tts.layers.hift import Hift
from npu_tts.models.decoder import Chunk, Decoder
from npu_tts.models.flow.calls import Piece, Shape, Utterance, pack
from npu_tts.models.flow.solver import FlowModel, Solver
from npu_tts.models.flow.sounding import Sounded, Sounder, Span
from npu_tts.models.pages import PagePool
from npu_tts.models.stages import FrameModel
from npu_tts.ops import PAGE, Target
from npu_tts.ops.contract import pieces
from npu_tts.tracing import stage

_FIRST_SECONDS = 0.4  # the least audio in a stream's first chunk. It has to last until the next block is made
_LOW_SECONDS = 0.2  # a listener needs audio with less than this left, or with less than a third of its last chunk
_BACKLOG_BLOCKS = 6  # a stream waits for no more, so that one call does not hold up the others for long
_PATIENCE = 2  # steps for which a stream's last tokens wait for a call that is made anyway


class FlowDecoder(Decoder):
    """The token loop's frames are token ids. A frame of the audio is one token long, and its latents are its mel.

    The flow's cache is only a cache: a stream that gets no pages has its earlier frames computed again. A speech that
    is not streamed takes one call at its end, and no pages.
    """

    even_steps = False

    def __init__(
        self, model: FrameModel, flow: FlowModel, vocoder: Hift, target: Target, pool: GraphPool, buckets: Buckets
    ) -> None:
        super().__init__(model, None, pool, buckets)
        self.has_vocoder, self.sample_rate = True, vocoder.sample_rate
        self.frame_samples, self._late = flow.ratio * vocoder.frame_samples, vocoder.lookahead
        self._flow, self._block, self._mels = flow, flow.room.block, flow.noise.shape[1]
        self._block_tokens = self._block // flow.ratio
        self._first_frames = self._late + round(_FIRST_SECONDS * vocoder.sample_rate / vocoder.frame_samples)
        self._solver, self.flow_pages = Solver(flow, target, pool), PagePool(flow.room.buckets)
        self._sounder = Sounder(vocoder, self._solver.mel, self._block, pool, buckets)
        self._utterances: dict[int, Utterance] = {}
        self._stepped: list[int] = []
        self._since_call = self._block_tokens  # the frames that the token loop has made since the flow last ran
        self._sounded: list[Sounded] = []

    # What a port must add, besides the hooks of a token loop

    def _clip(self, prompt: Any) -> tuple[list[int], bytes]:
        """The tokens that come before the speech, and all else that the flow reads for their frames.

        The prompt's `overhead` and `most_frames` must leave room for them in the flow.
        """
        raise NotImplementedError

    def _is_causal(self, prompt: Any) -> bool:
        """Whether a speech that is not streamed should have a stream's mask. Otherwise each frame attends to all."""
        return False

    def _keeps(self, utterance: Utterance, token: int) -> bool:
        """Whether the flow gets this new token. A port may leave some out, to shorten a pause."""
        return True

    # A request's start and end

    def join(self, slot: int, prompt: Any, positions: int, limit: int = 0, streamed: bool = False) -> bool:
        tokens, rest = self._clip(prompt)
        assert (len(tokens) + limit) * self._flow.ratio <= self._flow.room.buckets.capacity
        if joined := super().join(slot, prompt, positions, limit, streamed):
            name = hashlib.sha256(np.array(tokens).tobytes() + rest).digest()
            keys = [name + bytes([page]) for page in range(self._in_blocks(len(tokens)) // PAGE)]
            first, causal = len(tokens) * self._flow.ratio, streamed or self._is_causal(prompt)
            self._utterances[slot] = Utterance(prompt, [*tokens], first, causal, keys)
        return joined

    def leave(self, slot: int) -> None:
        super().leave(slot)
        utterance = self._utterances.pop(slot)
        own = [] if utterance.cached is None else self.flow_pages.close(slot)
        if utterance.unchecked:
            self._solver.wipe(own)

    # Steps

    def lead(self, slot: int) -> int:
        utterance = self._utterances[slot]
        if utterance.solved or utterance.complete or not self._streams[slot].streamed:
            return 0
        blocks = pieces(utterance.first + self._first_frames, self._block)
        return max(0, blocks * self._block_tokens + self._flow.lookahead - len(utterance.tokens))

    def frames_left(self, slot: int, most: int) -> int:
        stream = self._streams[slot]
        return 1 if self._utterances[slot].complete else stream.limit - stream.frames

    def launch(self, slots: list[int], count: int, ahead: Mapping[int, float | None] | None = None) -> None:
        """The flow rests while the token loop makes a block, unless the loop has nothing else to do."""
        ready = [slot for slot in slots if self._stop(slot)]
        first = [slot for slot in ready if not self._utterances[slot].solved]
        looping = [slot for slot in slots if not self._utterances[slot].complete]
        due = [slot for slot in ready if self._is_due(slot, (ahead or {}).get(slot) or 0)]
        if not set(looping) - set(first):
            due = ready
        elif self._since_call + count <= self._block_tokens:
            due = []
        self._stepped, self._sounded, self._launched = slots, [], []
        if due:  # its audio does not wait for more tokens
            others = (self._piece(slot) for slot in ready if slot not in due)
            for shape, members in pack(map(self._piece, due), others, self._solver.shapes):
                self._render(shape, members)
            self._since_call = 0
        else:
            super().launch(looping, count)
            self._since_call += count

    def _in_blocks(self, tokens: int) -> int:
        """The frames of the whole blocks that these tokens give."""
        return max(0, tokens - self._flow.lookahead) // self._block_tokens * self._block

    def _stop(self, slot: int) -> int:
        """The frame up to which the flow can go on now, or 0 if it cannot."""
        utterance = self._utterances[slot]
        if utterance.complete:
            return len(utterance.tokens) * self._flow.ratio
        stop = self._in_blocks(len(utterance.tokens))
        return stop if self._streams[slot].streamed and not self.lead(slot) and stop > utterance.solved else 0

    def _is_due(self, slot: int, ahead: float) -> bool:
        utterance = self._utterances[slot]
        utterance.most_ahead, utterance.waited = max(utterance.most_ahead, ahead), utterance.waited + utterance.complete
        backlog = self._stop(slot) - utterance.solved >= _BACKLOG_BLOCKS * self._block
        hungry = ahead < max(_LOW_SECONDS, utterance.most_ahead / 3)
        return not utterance.solved or hungry or backlog or utterance.waited > _PATIENCE

    def _piece(self, slot: int) -> Piece:
        utterance, stop, pool = self._utterances[slot], self._stop(slot), self.flow_pages
        if utterance.cached is None and self._streams[slot].streamed:
            utterance.cached = pool.open(slot, stop, utterance.keys)
        elif utterance.cached is not None and not pool.extend(slot, stop):
            pool.close(slot)
            utterance.cached = None
        if utterance.cached is None:
            return Piece(slot, utterance, 0, stop)
        pool.grow(slot, stop)
        return Piece(slot, utterance, utterance.cached, stop, pool.table[slot])

    def _render(self, shape: Shape, members: list[Piece]) -> None:
        self._solver.run(call := self._solver.call(shape, members))
        spans, place = [], 0
        for slot, utterance, start, stop, pages in members:
            assert utterance
            first, until = utterance.first, stop + self._late * utterance.complete
            begin = utterance.solved or first - first % self._block
            spans.append(
                Span(slot, utterance.prompt, begin - first, stop - first, until - first, place + first - start)
            )
            place += pieces(stop - start, call.shape.frames) * call.shape.frames
            utterance.solved, utterance.cached = stop, None if pages is None else stop
            utterance.most_ahead, utterance.unchecked = 0, True
        self._sounded += self._sounder.run(spans)

    def collect(self) -> dict[int, Chunk]:
        blocks = defaultdict(list)
        for block in self._sounded:
            blocks[block.span.slot].append(block)
        with stage("audio writing"):
            chunks = {slot: self._chunk(slot, blocks[slot]) for slot in self._stepped}
        before = {slot: self._streams[slot].frames for slot in self._stepped}
        for slot, made in super().collect().items():
            stream, utterance = self._streams[slot], self._utterances[slot]
            end = min(stream.limit, stream.frames if stream.end is None else stream.end)
            utterance.complete = stream.end is not None or end == stream.limit
            for token in made.latents[: end - before[slot]].tolist():
                (utterance.tokens if self._keeps(utterance, token) else utterance.dropped).append(token)
            if end == stream.limit:  # the engine sees that a limit is reached only by the length of the audio
                utterance.tokens += utterance.dropped
        return chunks

    def _chunk(self, slot: int, blocks: list[Sounded]) -> Chunk:
        utterance, stream = self._utterances[slot], self._streams[slot]
        audio, mel = self._aligned(blocks, utterance.mel)
        finite = stream.finite and bool(np.isfinite(audio).all())
        if blocks and finite:
            utterance.unchecked = False
            if utterance.cached is not None:
                self.flow_pages.share(slot, utterance.keys)
        ended = bool(blocks) and utterance.complete and stream.end is not None and stream.end < stream.limit
        return Chunk(audio, mel, ended, finite)

    def _aligned(self, blocks: list[Sounded], waiting: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The audio of the speech in these blocks, and the mel that made it. The mel that is left stays `waiting`."""
        audio = [np.zeros((0, self.frame_samples // self._flow.ratio), np.float32)]
        for span, start, values in blocks:
            waiting += [*values.numpy()[max(0, -start) : max(0, span.stop - start), : self._mels]]
            heard = start - self._late
            audio.append(values.numpy()[max(0, -heard) : max(0, span.stop - heard), self._mels :])
        frames = np.concatenate(audio)
        mel = np.array(waiting[: len(frames)], np.float32).reshape(-1, self._flow.ratio, self._mels)
        del waiting[: len(frames)]
        return frames.reshape(-1, self.frame_samples), mel

    def decode(self, frames: np.ndarray) -> np.ndarray:
        shape, most = (self._flow.ratio, self._mels), self._flow.room.buckets.capacity // self._flow.ratio
        if frames.shape[1:] != shape or not 0 < len(frames) <= most:
            raise InputError(f"Latents must be 1 to {most} frames shaped {shape}, not {frames.shape}.")
        mel = torch.tensor(frames, dtype=torch.float32).flatten(0, 1)
        self._solver.mel[: len(mel)].copy_(mel)
        blocks = self._sounder.run([Span(self._buckets.batch_size, None, 0, len(mel), len(mel) + self._late, 0)])
        self.wait()
        if not np.isfinite(audio := self._aligned(blocks, [])[0]).all():
            raise InputError("These latents give NaN or infinity.")
        return audio.ravel()
