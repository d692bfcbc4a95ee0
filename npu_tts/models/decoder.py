"""The device half of every model: it captures a port's stages, and runs them on the slots that are in use."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from npu_tts.errors import InputError
from npu_tts.graph import Buckets, Graphed, GraphPool
from npu_tts.graph.transfer import download
from npu_tts.models.probe import Probed
from npu_tts.models.prompt_runner import PromptRunner
from npu_tts.models.stages import ChunkStage, FrameModel, PromptStage, Row, Stream, Vocoder
from npu_tts.tracing import stage

_CONTEXTS_KEPT = 32
# A vocoder's last layers hold tens of channels for each sample. A batch goes through in parts, to bound that memory.
_SAMPLES_AT_ONCE = 1 << 17


@dataclass(frozen=True)
class Chunk:
    """One slot's share of a step, without the frames that came before or after its speech."""

    audio: np.ndarray  # (frames, samples per frame) fp32. With no vocoder it holds the tokens, (frames, 1)
    latents: np.ndarray  # (frames, ...), as the vocoder took them
    ended: bool  # the model has finished speaking
    finite: bool  # False if NaN or infinity turned up on the way to this audio
    padding: int = 0  # samples at its end that only fill the speech's last frame


class Decoder:
    """A port's subclass passes the stages that it has. `model` is the token loop, or None.

    With no vocoder, each frame must be one token id, and the tokens are the output.

    Graphs may be scarce, so what runs most often is captured first. Large shapes go first, to size the memory pool.
    """

    title = ""  # for the start-up table, if the family's title is too general
    step_name = "frame"  # of the token loop's graphs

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
        self._model, self._buckets, self._device = model, buckets, pool.device
        self.prompt_stage, self._chunk_stage, self._blank_latent = prompt_stage, chunk_stage, last.blank_frame
        self.sample_rate, self.frame_samples = (vocoder.sample_rate, vocoder.frame_samples) if vocoder else (0, 1)
        self.has_token_loop, self.has_vocoder = model is not None, vocoder is not None
        self.weight_bytes = model.weight_bytes if model else {}
        self._vocoder_lookahead: int = getattr(vocoder, "lookahead", 0)
        self._lookahead = self._vocoder_lookahead + (chunk_stage.lookahead if chunk_stage else 0)
        self._streams: dict[int, Stream] = {}
        self._unread: dict[int, Stream] = {}  # by slot: those that the prompt stage has not read yet

        if model:
            self._capture_loop(model, pool)
        if vocoder:
            self._capture_vocoder(vocoder, pool)
        if prompt_stage:
            self._prompts = PromptRunner(prompt_stage, pool, buckets)
        self._capture_prefill(pool)
        if vocoder:
            self._capture_vocoder_state(pool)

    def _capture_loop(self, model: FrameModel, pool: GraphPool) -> None:
        if self.has_vocoder:
            self._frames = self._buffers(model.blank_frame)
        # With no vocoder, the token goes in front of its status, so that a step ends with one download.
        self._status = self._buffers(torch.zeros(model.status_width + (not self.has_vocoder), dtype=torch.float32))
        idle = {n: self._frame_inputs([Row(slot) for slot in range(n)]) for n in self._buckets.batches[::-1]}
        steps = [(torch.tensor([0]), *idle[n], length) for n in idle for length in self._buckets.lengths[::-1]]
        self._frame = Probed(self._frame_step, steps, pool=pool, name=self.step_name)

    def _capture_vocoder(self, vocoder: Vocoder, pool: GraphPool) -> None:
        self._vocoder, self._silence = vocoder, vocoder.state.blank()
        self._delayed: dict[int, np.ndarray] = {}  # by slot: the latents whose audio the vocoder has not given yet
        self._contexts: LRUCache[bytes, Tensor] = LRUCache(_CONTEXTS_KEPT)
        self._latents = self._buffers(self._blank_latent) if self._chunk_stage else self._frames
        shapes = [([*range(n)], count) for n in self._buckets.batches[::-1] for count in self._buckets.chunks[::-1]]
        if self._chunk_stage:
            self._chunk = Graphed(self._chunk_step, [self._chunk_inputs(*s) for s in shapes], pool=pool, name="chunk")
        examples = [self._vocoder_inputs(*shape) for shape in shapes]
        self._vocode = Graphed(self._vocoder_step, examples, pool=pool, name="vocoder")

    def _capture_vocoder_state(self, pool: GraphPool) -> None:
        slot, blank = torch.tensor([0]), self._blank_latent
        self._restore = Graphed(self._reset_step, [(slot, self._silence)], pool=pool, name="vocoder reset")
        given = [(slot, torch.arange(n)[None], blank.expand(1, n, *blank.shape)) for n in self._buckets.chunks[::-1]]
        self._vocode_alone = Graphed(self._vocoder, given, pool=pool, name="vocoder alone")
        self._snapshot = Graphed(self._vocoder.state.snapshot, [(slot,)], pool=pool, name="vocoder snapshot")

    def _buffers(self, like: Tensor) -> dict[int, Tensor]:
        """By batch size: where a step's frames gather until the next stage takes them, (frames, batch, ...)."""
        most = self._buckets.chunks[-1]
        return {n: like.new_zeros(most, n, *like.shape).to(self._device) for n in self._buckets.batches[::-1]}

    # What a port may add

    def _capture_prefill(self, pool: GraphPool) -> None:
        """Capture what `_start` runs, such as the reading of a prompt into a KV cache."""

    def _start(self, slot: int, prompt: Any) -> Stream:
        """Begin a request in this slot."""
        return Stream(prompt, np.random.default_rng(prompt.seed % 2**64))

    def _silent(self, frame: np.ndarray) -> np.ndarray:
        """A silent frame for the vocoder to follow `frame`, which is the last of a speech or later."""
        return self._blank_latent.numpy()

    # What a port with a token loop must add

    def _frame_inputs(self, rows: list[Row]) -> tuple[Tensor, ...]:
        """Host tensors for one frame, its noise included."""
        raise NotImplementedError(f"{type(self).__name__} has a token loop, so it needs _frame_inputs.")

    def _spoken(self, stream: Stream, frames: np.ndarray, status: np.ndarray) -> int | None:
        """If the speech ends within these frames of a stream, how many of them belong to it."""
        raise NotImplementedError(f"{type(self).__name__} has a token loop, so it needs _spoken.")

    # On the device

    def _frame_step(self, index: Tensor, *inputs: Any) -> None:
        assert self._model
        frames, status = self._model.frame(*inputs)
        if self.has_vocoder:
            self._frames[len(frames)].index_copy_(0, index, frames[None])
        else:
            status = torch.cat([frames[:, None].float(), status], 1)  # fp32 holds every id below 2 ** 24
        self._status[len(frames)].index_copy_(0, index, status[None])

    def _chunk_step(self, slots: Tensor, places: Tensor, *inputs: Any) -> None:
        assert self._chunk_stage
        frames = self._frames[len(slots)][: len(places)].transpose(0, 1) if self._model else None
        self._latents[len(slots)].index_copy_(0, places, self._chunk_stage(slots, frames, *inputs).transpose(0, 1))

    def _vocoder_step(self, slots: Tensor, positions: Tensor) -> dict[str, Tensor]:
        """Returns all that the host needs of a step."""
        batch, count = positions.shape
        latents = self._latents[batch][:count]
        rows = max(1, _SAMPLES_AT_ONCE // (count * self._vocoder.frame_samples))
        parts = zip(slots.split(rows), positions.split(rows), latents.transpose(0, 1).split(rows), strict=True)
        audio = [self._vocoder(*part) for part in parts]
        results = {"audio": audio[0] if len(audio) == 1 else torch.cat(audio), "latents": latents}
        if self._model:
            results["status"] = self._status[batch][:count]
        if self._model and self._chunk_stage:
            results["frames"] = self._frames[batch][:count]
        return results

    def _reset_step(self, slot: Tensor, state: Tensor) -> None:
        self._vocoder.state.restore(slot, state)
        if self._chunk_stage:
            self._chunk_stage.state.clear(slot)

    # For the engine

    @stage("prefill")
    def join(self, slot: int, prompt: Any) -> None:
        """Begin a request in an idle slot, leaving the others as they are."""
        stream = self._start(slot, prompt)
        if self.has_vocoder:
            self._reset_vocoder(slot, stream.context)
        self._streams[slot] = stream
        if self.prompt_stage:
            self._unread[slot] = stream

    def _reset_vocoder(self, slot: int, context: np.ndarray) -> None:
        state, blank = self._silence, self._blank_latent
        if key := context.tobytes():
            if key not in self._contexts:
                self._contexts[key] = self._state_after(slot, context)
            state = self._contexts[key]
        self._restore(torch.tensor([slot]), state)
        self._delayed[slot] = blank.expand(self._vocoder_lookahead, *blank.shape).numpy()

    def read_prompts(self) -> None:
        """Run the prompt stage for all who have joined since the last call, with one wait for the device."""
        if not (self.prompt_stage and self._unread):
            return
        streams, self._unread = self._unread, {}
        with stage("prefill"):
            for slot, result in self._prompts.run(streams).items():
                stream = streams[slot]
                if not np.isfinite(result).all():
                    stream.finite, stream.end = False, 0
                elif (samples := self.prompt_stage.finish(stream, result)) is not None:
                    samples = (stream.prompt.fixed_frames or 0) * self.frame_samples or samples
                    stream.end, stream.padding = -(-samples // self.frame_samples), -samples % self.frame_samples

    def leave(self, slot: int) -> None:
        self._unread.pop(slot, None)
        if self._streams.pop(slot).tainted and self._model:
            for cache in self._model.caches:
                cache.wipe(slot)

    def lead(self, slot: int) -> int:
        """The frames still to be made before this slot gives its first audio."""
        stream = self._streams[slot]
        return max(0, max(stream.prompt.lead, self._lookahead) - stream.frames)

    def frames_left(self, slot: int, most: int) -> int:
        """The frames still to be made until this slot has given all its audio, or `most` if that is less."""
        stream = self._streams[slot]
        return most if stream.end is None else min(most, stream.end + self._lookahead - stream.frames)

    def step(self, count: int) -> dict[int, Chunk]:
        """Advance every joined slot by `count` frames, one of the chunk sizes, with one wait for the device."""
        slots = self._buckets.rows(self._streams)
        if self._model:
            self._loop(slots, count)
        if not self.has_vocoder:
            made = download([self._status[len(slots)][:count]], self._device)[0].numpy()
            return {
                slot: self._tokens_of(stream, made[:, row]) for row, (slot, stream) in enumerate(self._streams.items())
            }
        if self._chunk_stage:
            count = self._run_chunk_stage(slots, count)
        with stage("vocoder"):
            results = self._vocode.fetch(*self._vocoder_inputs(slots, count))
        with stage("audio writing"):
            audio = results.pop("audio").numpy()
            return {
                slot: self._chunk_of(slot, audio[row], **{name: made[:, row].numpy() for name, made in results.items()})
                for row, slot in enumerate(self._streams)
            }

    def _loop(self, slots: list[int], count: int) -> None:
        prompts = [stream.prompt for stream in self._streams.values()]
        for index in range(count):  # replays do not block, so the next frame's noise is drawn while this one runs
            with stage("frame inputs"):
                rows = [self._row(slot, index) for slot in slots]
                length = self._buckets.length(max(row.position for row in rows) + 1)
                inputs = torch.tensor([index]), *self._frame_inputs(rows), length
            with stage("frame"):  # the model's own stages lie within, unless one graph hides them
                self._frame.run_for(prompts, *inputs)

    def _run_chunk_stage(self, slots: list[int], count: int) -> int:
        """Returns how many frames the vocoder has to take. It skips those that are still silent in every row."""
        assert self._chunk_stage
        silent = self._chunk_stage.lookahead - max(stream.frames for stream in self._streams.values())
        skipped = 0 if self._model else count - self._buckets.chunk_covering(count - max(0, silent))
        with stage("frame inputs"):
            inputs = self._chunk_inputs(slots, count, skipped)
        with stage("chunk"):
            self._chunk(*inputs)
        for stream in self._streams.values():
            stream.frames += skipped
        return count - skipped

    def _tokens_of(self, stream: Stream, made: np.ndarray) -> Chunk:
        """`made` has a token and its status in each row. The token that ends the output is kept."""
        tokens = made[:, 0].astype(np.int64)
        self._look_for_end(stream, tokens, made[:, 1:])
        kept = tokens if stream.end is None else tokens[: stream.end + 1 - stream.frames]
        stream.frames += len(tokens)
        return Chunk(kept[:, None], kept, stream.end is not None, stream.finite)

    def _chunk_of(
        self,
        slot: int,
        audio: np.ndarray,
        latents: np.ndarray,
        status: np.ndarray | None = None,
        frames: np.ndarray | None = None,
    ) -> Chunk:
        stream, count = self._streams[slot], len(latents)
        if status is not None:
            self._look_for_end(stream, latents if frames is None else frames, status)
        if stream.end is not None:
            audio = self._with_tail(slot, audio, latents[-1])
        aligned = np.concatenate([self._delayed[slot], latents])
        self._delayed[slot] = aligned[count:]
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
        finite = np.isfinite(status).all(1)
        stream.finite &= bool(finite[: None if stream.end is None else max(0, stream.end + 1 - stream.frames)].all())
        stream.tainted |= not finite.all()

    def _with_tail(self, slot: int, audio: np.ndarray, last: np.ndarray) -> np.ndarray:
        """A subclass may add the audio that is still in the vocoder at the end. By default further steps give it."""
        return audio

    @stage("vocoder")
    def decode(self, slot: int, frames: np.ndarray) -> np.ndarray:
        """The audio of given frames, made in an idle slot: (samples,) fp32."""
        shape, late = tuple(self._blank_latent.shape), self._vocoder_lookahead
        if frames.shape[1:] != shape or not 0 < len(frames) <= self._buckets.capacity:
            raise InputError(
                f"Latents must be 1 to {self._buckets.capacity} frames shaped {shape}, not {frames.shape}."
            )
        followed = np.concatenate([frames, np.broadcast_to(self._silent(frames[-1]), (late, *shape))])
        audio = torch.cat(
            [self._vocode_alone.fetch(*inputs).flatten() for inputs in self._vocoder_feed(slot, followed)]
        )
        if not audio.isfinite().all():
            raise InputError("These latents give NaN or infinity.")
        return audio[late * self.frame_samples :].clamp(-1, 1).numpy()

    def _row(self, slot: int, index: int = 0) -> Row:
        stream = self._streams.get(slot)
        if stream is None:
            return Row(slot)
        frame = stream.frames + index
        # A full slot may be carried to the end of a step. The engine drops those frames.
        return Row(slot, stream, frame, min(stream.prompt.length + frame, self._buckets.capacity - 1))

    def _chunk_inputs(self, slots: list[int], count: int, skipped: int = 0) -> tuple[Tensor, ...]:
        """The vocoder reads its buffer from the top, so frames that it skips go last."""
        assert self._chunk_stage
        places = torch.arange(count).roll(skipped)
        return torch.tensor(slots), places, *self._chunk_stage.inputs([*map(self._row, slots)], count)

    def _vocoder_inputs(self, slots: list[int], count: int) -> tuple[Tensor, Tensor]:
        done = {slot: len(stream.context) + stream.frames for slot, stream in self._streams.items()}
        return torch.tensor(slots), torch.tensor([[done.get(slot, 0)] for slot in slots]) + torch.arange(count)

    def _vocoder_feed(self, slot: int, frames: np.ndarray) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Resets the slot's vocoder, then yields the inputs that take it through `frames`."""
        self._restore(torch.tensor([slot]), self._silence)
        given, done = torch.tensor(frames).to(self._blank_latent.dtype), 0
        while done < len(given):
            end = done + self._buckets.chunk_within(len(given) - done)
            yield torch.tensor([slot]), torch.arange(done, end)[None], given[None, done:end]
            done = end

    @stage("reference encoding")
    def _state_after(self, slot: int, context: np.ndarray) -> Tensor:
        for inputs in self._vocoder_feed(slot, context):
            self._vocode_alone(*inputs)
        return self._snapshot(torch.tensor([slot]))
