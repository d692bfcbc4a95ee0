"""The device half of every model: slots that are prefilled, advanced a frame per replay, and turned into sound."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from npu_tts.errors import InputError
from npu_tts.graph import Buckets, Graphed, GraphPool
from npu_tts.layers.kv_cache import PagedCache
from npu_tts.layers.streaming import StreamState
from npu_tts.models.probe import Probed
from npu_tts.models.recent import Recent
from npu_tts.profiler import stage

_CONTEXTS_KEPT = 32
# A vocoder's last layers hold tens of channels for each sample. A batch goes through in turns, to bound that memory.
_SAMPLES_AT_ONCE = 1 << 17


class FrameModel(Protocol):
    caches: list[PagedCache]
    blank_frame: Tensor  # on the host, with a frame's shape and dtype
    status_width: int
    weight_bytes: dict[str, int]  # by stage: the matrices that one frame reads, each as often as it is read

    def frame(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Takes the decoder's `_frame_inputs`, then the KV length bucket.

        Whatever it samples, rounds or solves for goes through `probe.choose`.
        Returns each row's frame, and its status (batch, status_width) in fp32, which is finite only if all was.
        """


class Vocoder(Protocol):
    state: StreamState
    sample_rate: int
    frame_samples: int

    def __call__(self, slots: Tensor, positions: Tensor, frames: Tensor, /) -> Tensor:
        """slots (batch,), positions (batch, n), frames (batch, n, ...) to (batch, n, samples) in fp32."""


@dataclass
class Stream:
    """A request in its slot."""

    prompt: Any
    noise: Any  # its own generator
    context: np.ndarray  # frames that the vocoder hears first, such as a cloned clip's
    frames: int = 0
    tainted: bool = False  # its KV cache may hold NaN


class Row(NamedTuple):
    """One row of one frame. An idle slot that pads the batch has no stream; its next prefill overwrites position 0."""

    slot: int
    stream: Stream | None = None
    frame: int = 0
    position: int = 0


@dataclass(frozen=True)
class Chunk:
    """One slot's share of a step, without what came after the end of its speech."""

    audio: np.ndarray  # (frames, samples per frame) fp32
    latents: np.ndarray  # (frames, ...), as the vocoder took them
    ended: bool  # the model has finished speaking
    finite: bool  # False if NaN or infinity turned up on the way to this audio


class Decoder(ABC):
    """What runs most often asks for graphs first, in case they are scarce. Large shapes go first to size the pool."""

    def __init__(self, model: FrameModel, vocoder: Vocoder, pool: GraphPool, buckets: Buckets) -> None:
        self._model, self._vocoder, self._buckets = model, vocoder, buckets
        self.sample_rate, self.weight_bytes = vocoder.sample_rate, model.weight_bytes
        self._streams: dict[int, Stream] = {}
        self._silence = vocoder.state.blank()
        self._contexts: Recent[Tensor] = Recent(_CONTEXTS_KEPT)
        batches, lengths, chunks = (sizes[::-1] for sizes in (buckets.batches, buckets.lengths, buckets.chunks))

        # A step's frames gather here, by batch size, until the vocoder takes them.
        blank, slot = model.blank_frame, torch.tensor([0])
        self._frames = {n: blank.new_zeros(chunks[0], n, *blank.shape).to(pool.device) for n in batches}
        self._status = {n: torch.zeros(chunks[0], n, model.status_width).float().to(pool.device) for n in batches}

        idle = {n: self._frame_inputs([Row(slot) for slot in range(n)]) for n in batches}
        steps = [(torch.tensor([0]), *idle[n], length) for n in batches for length in lengths]
        self._frame = Probed(self._frame_step, steps, pool=pool, name="frame")
        ends = [self._vocoder_inputs([*range(n)], frames) for n in batches for frames in chunks]
        self._vocode = Graphed(self._vocoder_step, ends, pool=pool, name="vocoder")
        self._capture_prefill(pool)
        self._restore = Graphed(vocoder.state.restore, [(slot, self._silence)], pool=pool, name="vocoder reset")
        given = [(slot, torch.arange(n)[None], blank.expand(1, n, *blank.shape)) for n in chunks]
        self._hear = Graphed(vocoder, given, pool=pool, name="vocoder alone")
        self._snapshot = Graphed(vocoder.state.snapshot, [(slot,)], pool=pool, name="vocoder snapshot")

    # What a model adds

    @abstractmethod
    def _capture_prefill(self, pool: GraphPool) -> None: ...

    @abstractmethod
    def _start(self, slot: int, prompt: Any) -> Stream:
        """Read the prompt into the slot."""

    @abstractmethod
    def _frame_inputs(self, rows: list[Row]) -> tuple[Tensor, ...]:
        """Host tensors for one frame, its noise included."""

    @abstractmethod
    def _spoken(self, stream: Stream, frames: np.ndarray, status: np.ndarray) -> int | None:
        """If the speech ends within these frames of a stream, how many of them belong to it."""

    # On the device

    def _frame_step(self, index: Tensor, *inputs: Any) -> None:
        frames, status = self._model.frame(*inputs)
        self._frames[len(frames)].index_copy_(0, index, frames[None])
        self._status[len(frames)].index_copy_(0, index, status[None])

    def _vocoder_step(self, slots: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        batch, count = positions.shape
        frames = self._frames[batch][:count]
        rows = max(1, _SAMPLES_AT_ONCE // (count * self._vocoder.frame_samples))
        turns = zip(slots.split(rows), positions.split(rows), frames.transpose(0, 1).split(rows), strict=True)
        audio = [self._vocoder(*turn) for turn in turns]
        return audio[0] if len(audio) == 1 else torch.cat(audio), frames, self._status[batch][:count]

    # For the engine

    @stage("prefill")
    def join(self, slot: int, prompt: Any) -> None:
        """Prefill an idle slot, leaving the others as they are."""
        stream, heard = self._start(slot, prompt), self._silence
        if len(stream.context):
            heard = self._contexts.get(stream.context.tobytes(), lambda: self._state_after(slot, stream.context))
        self._restore(torch.tensor([slot]), heard)
        self._streams[slot] = stream

    def leave(self, slot: int) -> None:
        if self._streams.pop(slot).tainted:
            for cache in self._model.caches:
                cache.wipe(slot)

    def step(self, count: int) -> dict[int, Chunk]:
        """Advance every joined slot by `count` frames, one of the chunk sizes, with one wait for the device."""
        slots = self._buckets.rows(self._streams)
        prompts = [stream.prompt for stream in self._streams.values()]
        for index in range(count):  # replays do not block, so the next frame's noise is drawn while this one runs
            with stage("frame inputs"):
                rows = [self._row(slot, index) for slot in slots]
                length = self._buckets.length(max(row.position for row in rows) + 1)
                inputs = torch.tensor([index]), *self._frame_inputs(rows), length
            with stage("frame"):  # the model's own stages lie within, unless one graph hides them
                self._frame.run_for(prompts, *inputs)
        with stage("vocoder"):
            audio, frames, status = (t.numpy() for t in self._vocode.fetch(*self._vocoder_inputs(slots, count)))
        return self._chunks(audio, frames, status)

    @stage("audio writing")
    def _chunks(self, audio: np.ndarray, frames: np.ndarray, status: np.ndarray) -> dict[int, Chunk]:
        chunks, count = {}, len(frames)
        for row, (slot, stream) in enumerate(self._streams.items()):
            spoken = self._spoken(stream, frames[:, row], status[:, row])
            sound = np.isfinite(status[:, row]).all(1)
            wave, latents = self._sound(slot, stream, audio[row], frames[:, row], spoken)
            finite = bool(sound[: None if spoken is None else spoken + 1].all() and np.isfinite(wave).all())
            chunks[slot] = Chunk(wave.clip(-1, 1), latents.copy(), spoken is not None, finite)
            stream.tainted |= not sound.all()
            stream.frames += count
        return chunks

    def _sound(
        self, slot: int, stream: Stream, audio: np.ndarray, frames: np.ndarray, spoken: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The audio that a step adds to a speech, and the frames that it is the sound of."""
        return audio[:spoken], frames[:spoken]

    @stage("vocoder")
    def decode(self, slot: int, frames: np.ndarray) -> np.ndarray:
        """The sound of given frames, made in an idle slot: (samples,) fp32."""
        shape = tuple(self._model.blank_frame.shape)
        if frames.shape[1:] != shape or not 0 < len(frames) <= self._buckets.capacity:
            raise InputError(
                f"Latents must be 1 to {self._buckets.capacity} frames shaped {shape}, not {frames.shape}."
            )
        audio = torch.cat([self._hear.fetch(*inputs).flatten() for inputs in self._hearing(slot, frames)])
        if not audio.isfinite().all():
            raise InputError("These latents give NaN or infinity.")
        return audio.clamp(-1, 1).numpy()

    def _row(self, slot: int, index: int) -> Row:
        stream = self._streams.get(slot)
        if stream is None:
            return Row(slot)
        frame = stream.frames + index
        # A full slot may be carried to the end of a step. The engine drops those frames.
        return Row(slot, stream, frame, min(stream.prompt.length + frame, self._buckets.capacity - 1))

    def _vocoder_inputs(self, slots: list[int], count: int) -> tuple[Tensor, Tensor]:
        heard = {slot: len(stream.context) + stream.frames for slot, stream in self._streams.items()}
        return torch.tensor(slots), torch.tensor([[heard.get(slot, 0)] for slot in slots]) + torch.arange(count)

    def _hearing(self, slot: int, frames: np.ndarray) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Resets the slot's vocoder, then yields the inputs that take it through `frames`."""
        self._restore(torch.tensor([slot]), self._silence)
        given, done = torch.tensor(frames).to(self._model.blank_frame.dtype), 0
        while done < len(given):
            end = done + self._buckets.chunk_within(len(given) - done)
            yield torch.tensor([slot]), torch.arange(done, end)[None], given[None, done:end]
            done = end

    @stage("reference encoding")
    def _state_after(self, slot: int, context: np.ndarray) -> Tensor:
        for inputs in self._hearing(slot, context):
            self._hear(*inputs)
        return self._snapshot(torch.tensor([slot]))
