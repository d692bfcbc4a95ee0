"""The device half of every model: it captures a port's stages, and runs them on the slots that are in use."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_tts.errors import InputError
from npu_tts.graph import Buckets, GraphPool
from npu_tts.graph.transfer import wait
from npu_tts.models.pages import PagePool
from npu_tts.models.prefill import PrefillRunner
from npu_tts.models.prompt_runner import PromptRunner
from npu_tts.models.stages import ChunkStage, FrameModel, PromptChunk, PromptStage, Row, Stream, Vocoder
from npu_tts.models.step_graphs import StepGraphs, StepResults
from npu_tts.models.vocoder_states import VocoderStates
from npu_tts.ops import PAGE
from npu_tts.tracing import stage

# Between two steps, prompts get this many replays and new clips twice as many, unless no stream is running.
_PREFILL_REPLAYS = 4
# By the cost model, a frame takes three times as long as reading its weights, and as long as reading a GiB at least.
_FRAME_TO_WEIGHTS, _LEAST_FRAME_BYTES = 3, 1 << 30


@dataclass(frozen=True)
class Chunk:
    """One slot's share of a step, without the frames that came before or after its speech."""

    audio: np.ndarray  # (frames, samples per frame) fp32. With no vocoder it holds the tokens, (frames, 1)
    latents: np.ndarray  # (frames, ...), as the vocoder took them
    ended: bool  # the model has finished speaking
    finite: bool  # False if NaN or infinity turned up on the way to this audio
    padding: int = 0  # samples at its end that only fill the speech's last frame


class _Batch(NamedTuple):
    """Rows that the device is working on."""

    streams: dict[int, Stream]
    results: StepResults  # valid after the next wait


class Decoder:
    """A port's subclass passes the stages that it has. `model` is the token loop, or None.

    With no vocoder, each frame must be one token id, and the tokens are the output.

    Graphs may be scarce, so what runs most often is captured first. Large shapes go first, to size the memory pool.
    """

    title = ""  # for the start-up table, if the family's title is too general
    step_name = "frame"  # of the token loop's graphs
    even_steps = True  # False if only some of its steps make audio, which then take much longer than the others

    def __init__(
        self,
        model: FrameModel | None,
        vocoder: Vocoder | None,
        pool: GraphPool,
        buckets: Buckets,
        *,
        prompt_stage: PromptStage | None = None,
        chunk_stage: ChunkStage | None = None,
    ) -> None:
        if (last := chunk_stage or model) is None or (chunk_stage and not vocoder):
            raise TypeError("A decoder needs a token loop, or a chunk stage and a vocoder.")
        self._buckets, self._device, self._caches = buckets, pool.device, model.caches if model else []
        self.prompt_stage, self._chunk_stage, self._blank_latent = prompt_stage, chunk_stage, last.blank_frame
        self.sample_rate, self.frame_samples = (vocoder.sample_rate, vocoder.frame_samples) if vocoder else (0, 1)
        self.has_token_loop, self.has_vocoder = model is not None, vocoder is not None
        self.weight_bytes = model.weight_bytes if model else {}
        self.pages = PagePool(buckets) if self._caches else None
        self._vocoder_lookahead: int = getattr(vocoder, "lookahead", 0)
        self._lookahead = self._vocoder_lookahead + (chunk_stage.lookahead if chunk_stage else 0)
        self._streams: dict[int, Stream] = {}
        self._joining: dict[int, Stream] = {}  # those of them that cannot take a step yet
        self._launched: list[_Batch] = []
        self._refused: tuple[int | None, Stream | None] = None, None  # the slot and the request that wait for pages

        self._graphs = StepGraphs(model, chunk_stage, vocoder, self._frame_inputs, pool, buckets, self.step_name)
        if prompt_stage:
            self._prompts = PromptRunner(prompt_stage, pool, buckets)
        read = getattr(model, "prefill", None)
        self._prefill = read and PrefillRunner(read, self._prefill_inputs, pool, buckets)
        self._capture_more(pool)
        self._states = vocoder and VocoderStates(vocoder, chunk_stage, self._blank_latent, pool, buckets)

    # What a port may add

    def _start(self, slot: int, prompt: Any) -> Stream:
        """Begin a request in this slot. This runs on the host, and should raise for anything wrong in the prompt."""
        return Stream(prompt, np.random.default_rng(prompt.seed % 2**64))

    def _capture_more(self, pool: GraphPool) -> None:
        """Capture any other function that the port calls."""

    def _prompt_bytes(self, stream: Stream, span: slice) -> bytes | None:
        """All that the model reads at these positions. Prompts that begin with the same bytes share their pages."""
        return None

    def _silent(self, frame: np.ndarray) -> np.ndarray:
        """A silent frame for the vocoder to follow `frame`, which is the last of a speech or later."""
        return self._blank_latent.numpy()

    def _with_tail(self, slot: int, audio: np.ndarray, last: np.ndarray) -> np.ndarray:
        """A subclass may add the audio that is still in the vocoder at the end. By default further steps give it."""
        return audio

    # What a port with a token loop must add

    def _prefill_inputs(self, chunks: list[PromptChunk], size: int) -> tuple[Tensor, ...]:
        """Host tensors for the model's `prefill`, with a row for each chunk, padded to `size` positions."""
        raise NotImplementedError(f"{type(self).__name__} has a prefill, so it needs _prefill_inputs.")

    def _frame_inputs(self, rows: list[Row]) -> tuple[Tensor, ...]:
        """Host tensors for one frame, its noise included."""
        raise NotImplementedError(f"{type(self).__name__} has a token loop, so it needs _frame_inputs.")

    def _spoken(self, stream: Stream, frames: np.ndarray, status: np.ndarray) -> int | None:
        """If the speech ends within these frames of a stream, how many of them belong to it."""
        raise NotImplementedError(f"{type(self).__name__} has a token loop, so it needs _spoken.")

    # For the engine: a request's start and end

    def join(self, slot: int, prompt: Any, positions: int, limit: int = 0, streamed: bool = False) -> bool:
        """Begin a request of at most `positions` and `limit` frames. Returns False if the KV cache has no room now."""
        (again, stream), self._refused = self._refused, (None, None)
        if stream is None or again != slot or stream.prompt is not prompt:
            stream = self._start(slot, prompt)
            stream.keys = self._page_keys(stream) if self.pages else []
        stream.limit, stream.streamed = limit, streamed
        stream.room = min(positions + max(0, self._lookahead - prompt.lead), self._buckets.capacity)
        stream.read = 0 if self._prefill else prompt.length
        if self.pages:
            if (shared := self.pages.open(slot, stream.room, stream.keys)) is None:
                self._refused = slot, stream
                return False
            stream.read += shared
        stream.delayed = self._blank_latent.expand(self._vocoder_lookahead, *self._blank_latent.shape).numpy()
        self._streams[slot] = self._joining[slot] = stream
        return True

    def _page_keys(self, stream: Stream) -> list[bytes]:
        """The prompt's last position is always read, since it gives the slot its state. A probe sees every chunk."""
        keys, digest = [], hashlib.sha256()
        for end in range(PAGE, stream.prompt.length, PAGE) if self._prefill and not self._prefill.is_probed else ():
            if (contents := self._prompt_bytes(stream, slice(end - PAGE, end))) is None:
                break
            digest.update(hashlib.sha256(contents).digest())
            keys.append(digest.digest())
        return keys

    @property
    def joining(self) -> list[int]:
        return [*self._joining]

    def read_prompts(self) -> None:
        """Read the new prompts for a few replays. If no stream can take a step then, read on until one can."""
        while self._joining:
            self._prefill_some()
            read = {slot: stream for slot, stream in self._joining.items() if not stream.unread}
            ready = self._states.prepare(read, 2 * _PREFILL_REPLAYS) if self._states else [*read]
            if self.prompt_stage and ready:
                self._run_prompt_stage({slot: read[slot] for slot in ready})
            for slot in ready:
                del self._joining[slot]
            if len(self._joining) < len(self._streams):
                return

    def _prefill_some(self) -> None:
        for _ in range(_PREFILL_REPLAYS):
            unread = {slot: stream for slot, stream in self._joining.items() if stream.unread}
            if not (self._prefill and unread):
                return
            chunks, shape = self._prefill.next_batch(unread)
            self._grow({chunk.slot: chunk.span.stop for chunk in chunks})
            self._prefill.run(chunks, shape)

    def _run_prompt_stage(self, streams: dict[int, Stream]) -> None:
        assert self.prompt_stage
        for slot, result in self._prompts.run(streams).items():
            stream = streams[slot]
            if not np.isfinite(result).all():
                stream.finite, stream.end = False, 0
            elif (samples := self.prompt_stage.finish(stream, result)) is not None:
                samples = (stream.prompt.fixed_frames or 0) * self.frame_samples or samples
                stream.end, stream.padding = -(-samples // self.frame_samples), -samples % self.frame_samples

    def _grow(self, positions: dict[int, int]) -> None:
        if not self.pages:
            return
        for slot, needed in positions.items():
            self.pages.grow(slot, needed)
        if self.pages.changed:
            for table in {cache.table for cache in self._caches}:
                table.assign(self.pages.table)
            self.pages.changed = False

    def leave(self, slot: int) -> None:
        """Pages are wiped if they may hold NaN. That is unknown until the stream's first step has been collected."""
        stream = self._streams.pop(slot)
        self._joining.pop(slot, None)
        if self._states:
            self._states.forget(slot)
        own = self.pages.close(slot) if self.pages else []
        if stream.tainted or not stream.frames:
            for cache in self._caches:
                cache.wipe(own)

    # For the engine: steps

    def lead(self, slot: int) -> int:
        """The frames still to be made before this slot gives its first audio."""
        stream = self._streams[slot]
        return max(0, max(stream.prompt.lead, self._lookahead) - stream.frames)

    def frames_left(self, slot: int, most: int) -> int:
        """The frames still to be made until this slot has given all its audio, or `most` if that is less."""
        stream = self._streams[slot]
        return most if stream.end is None else min(most, stream.end + self._lookahead - stream.frames)

    def launch(self, slots: list[int], count: int, ahead: Mapping[int, float | None] | None = None) -> None:
        """Start to advance these slots by `count` frames, one of the chunk sizes. It does not wait for the device.

        `ahead` has the seconds of audio that each listener has left, for a subclass that makes audio in larger pieces.
        """
        groups, self._launched = [slots], []
        if self.pages:
            positions = {slot: self._row(slot, count - 1).position + 1 for slot in slots}
            self._grow(positions)
            groups = self._buckets.groups(positions, self._replay_cost())
        for group in groups:
            streams = {slot: self._streams[slot] for slot in group}
            self._launched.append(_Batch(streams, self._launch(streams, count)))

    def _replay_cost(self) -> float:
        """In KV positions. A CPU reads only each row's own positions, so there a long row costs the others nothing."""
        if self._device.type == "cpu":
            return 1e12
        frame_bytes = max(_FRAME_TO_WEIGHTS * sum(self.weight_bytes.values()), _LEAST_FRAME_BYTES)
        return frame_bytes / sum(cache.position_bytes for cache in self._caches)

    def _launch(self, streams: dict[int, Stream], count: int) -> StepResults:
        slots = self._buckets.padded([*streams])
        for index in range(count if self.has_token_loop else 0):
            # Replays do not block, so the next frame's inputs are made while this one runs.
            self._graphs.frame([self._row(slot, index) for slot in slots], index)
        if self._chunk_stage:  # the vocoder skips the frames that are still silent in every row
            silent = self._chunk_stage.lookahead - max(stream.frames for stream in streams.values())
            skipped = 0 if self.has_token_loop else count - self._buckets.chunk_covering(count - max(0, silent))
            self._graphs.chunk([*map(self._row, slots)], count, skipped)
            count -= skipped
            for stream in streams.values():
                stream.frames += skipped
        starts = [len(stream.context) + stream.frames for stream in streams.values()]
        return self._graphs.finish(slots, starts, count)

    def _row(self, slot: int, index: int = 0) -> Row:
        stream = self._streams.get(slot)
        if stream is None:
            return Row(slot)
        frame = stream.frames + index
        # A stream may be carried past its limit to the end of a step. The engine drops those frames.
        return Row(slot, stream, frame, min(stream.prompt.length + frame, stream.room - 1))

    def wait(self) -> None:
        wait(self._device)

    @stage("audio writing")
    def collect(self) -> dict[int, Chunk]:
        """The results of the last `launch`. Call `wait` first."""
        chunks, batches, self._launched = {}, self._launched, []
        for streams, results in batches:
            for (slot, stream), row in zip(streams.items(), self._graphs.rows_of(results), strict=False):
                if row.status is not None:
                    self._look_for_end(stream, row.frames, row.status)
                if self.pages and stream.keys and not stream.tainted:
                    self.pages.share(slot, stream.keys)
                    stream.keys = []
                if row.audio is None:
                    chunks[slot] = self._tokens_of(stream, row.frames)
                else:
                    chunks[slot] = self._audio_of(slot, row.audio, row.latents)
        return chunks

    def _tokens_of(self, stream: Stream, tokens: np.ndarray) -> Chunk:
        """The token that ends the output is kept."""
        kept = tokens if stream.end is None else tokens[: stream.end + 1 - stream.frames]
        stream.frames += len(tokens)
        return Chunk(kept[:, None], kept, stream.end is not None, stream.finite)

    def _audio_of(self, slot: int, audio: np.ndarray, latents: np.ndarray) -> Chunk:
        stream, count = self._streams[slot], len(latents)
        if stream.end is not None:
            audio = self._with_tail(slot, audio, latents[-1])
        aligned = np.concatenate([stream.delayed, latents])
        stream.delayed = aligned[count:]
        left = self.frames_left(slot, len(audio) + 1)
        kept, ended = slice(self.lead(slot), min(left, len(audio))), left <= len(audio)
        stream.frames += count
        finite = stream.finite and bool(np.isfinite(audio[kept]).all())
        return Chunk(audio[kept].clip(-1, 1), aligned[kept], ended, finite, stream.padding * ended)

    def _look_for_end(self, stream: Stream, frames: np.ndarray, status: np.ndarray) -> None:
        """The frame that ends a speech has to be finite too. Those after it do not count."""
        if stream.end is None:
            spoken = self._spoken(stream, frames, status)
            if fixed := stream.prompt.fixed_frames:
                left = fixed + max(0, stream.prompt.lead - self._lookahead) - stream.frames
                spoken = left if left < len(frames) else None
            stream.end = None if spoken is None else stream.frames + spoken
        if not np.isfinite(status).all():
            counted = None if stream.end is None else max(0, stream.end + 1 - stream.frames)
            stream.finite &= bool(np.isfinite(status[:counted]).all())
            stream.tainted = True

    @stage("vocoder")
    def decode(self, frames: np.ndarray) -> np.ndarray:
        """The audio of given frames: (samples,) fp32."""
        shape, late = tuple(self._blank_latent.shape), self._vocoder_lookahead
        if frames.shape[1:] != shape or not 0 < len(frames) <= self._buckets.capacity:
            raise InputError(
                f"Latents must be 1 to {self._buckets.capacity} frames shaped {shape}, not {frames.shape}."
            )
        assert self._states
        silence = np.broadcast_to(self._silent(frames[-1]), (late, *shape))
        audio = self._states.audio_of(np.concatenate([frames, silence]))
        if not torch.isfinite(audio).all():
            raise InputError("These latents give NaN or infinity.")
        return audio[late * self.frame_samples :].clamp(-1, 1).numpy()
