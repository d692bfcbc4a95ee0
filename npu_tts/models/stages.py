"""The stages that a port may have, in the order that they run. `Decoder` graphs, batches and checks each of them.

    prompt stage ─▶ token loop ─▶ chunk stage ─▶ vocoder

A speech model has a vocoder, and a token loop or a chunk stage or both. A language model has only the token loop.
What runs on the device is pure: it reads nothing
back, and no shape depends on data. Whatever it samples, rounds or solves for goes through `probe.choose`.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from npu_tts.layers.kv_cache import PagedCache
from npu_tts.layers.streaming import StreamState


@dataclass
class Stream:
    """A request in its slot."""

    prompt: Any
    noise: Any  # its own generator
    context: np.ndarray = field(default_factory=lambda: np.zeros(0))  # frames that the vocoder hears first, of a clip
    frames: int = 0  # that it has been advanced by
    limit: int = 0  # the engine takes no more frames than this
    streamed: bool = False  # its audio is wanted as it comes
    notes: Any = None  # whatever one of the port's stages leaves on the host for a later one
    end: int | None = None  # the frame after the last one of its speech, once that is known
    padding: int = 0  # samples of that last frame that are no part of the speech
    finite: bool = True  # False once NaN or infinity has turned up before the end
    tainted: bool = False  # its KV cache may hold NaN
    read: int = 0  # the positions of its prompt that are in the KV cache
    room: int = 0  # the KV positions that it has reserved
    keys: list[bytes] = field(default_factory=list)  # of the pages that it will share, once they are known to be finite
    delayed: np.ndarray = field(default_factory=lambda: np.zeros(0))  # the latents that the vocoder has not sounded yet

    @property
    def unread(self) -> int:
        return self.prompt.length - self.read


class Row(NamedTuple):
    """One row of a batch. A row that only pads the batch has no stream, and what it writes in its slot is not read."""

    slot: int
    stream: Stream | None = None
    frame: int = 0
    position: int = 0


class PromptChunk(NamedTuple):
    """One row of a prefill: the positions of a prompt that it reads. A row that only pads the batch has no stream."""

    slot: int
    stream: Stream | None = None
    span: slice = slice(0, 0)

    @property
    def size(self) -> int:
        return self.span.stop - self.span.start


class PromptStage(Protocol):
    """Reads whole prompts, as a text encoder does. All the requests that join together share one wait for it."""

    lengths: tuple[int, ...]  # its buckets, ascending. The frontend must keep a prompt within the last

    def length(self, prompt: Any, /) -> int: ...

    def inputs(self, rows: list[Row], length: int, /) -> tuple[Tensor, ...]:
        """Host tensors, padded to `length`. Padding rows name one slot past the last, so keep a spare one."""

    def __call__(self, slots: Tensor, /, *inputs: Any) -> Tensor:
        """Keeps by slot what later stages need. Returns the host's part, such as durations: (batch, length) fp32."""

    def finish(self, stream: Stream, result: np.ndarray, /) -> int | None:
        """Takes that on the host, without its padding. Returns the speech's length in samples, if it is now known."""


class FrameModel(Protocol):
    """The token loop: one frame for each replay, from the frames before it.

    One that reads a prompt into its caches also has `prefill(slots, positions, last, *inputs, length)`. slots is
    (batch,), positions is (batch, size), and `last` is each row's last real position as an index into batch * size.
    """

    caches: list[PagedCache]
    blank_frame: Tensor  # on the host, with a frame's shape and dtype: fp32, or integers below 2 ** 24
    status_width: int
    weight_bytes: dict[str, int]  # by stage: the matrices that one frame reads, each as often as it is read

    def frame(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Takes the decoder's `_frame_inputs`, then the KV length bucket.

        Returns each row's frame, and its status (batch, status_width) in fp32, which is finite only if all was.
        """


class ChunkStage(Protocol):
    """Makes the vocoder's input for a whole chunk of frames in one replay, as a flow does.

    If it is late, what it gives before the speech must leave the vocoder's state blank, since that may be skipped.
    """

    state: StreamState  # cleared when a request takes a slot
    lookahead: int  # its results are late by this many frames
    blank_frame: Tensor  # on the host: one frame of its result, which the vocoder takes for silence

    def inputs(self, rows: list[Row], count: int, /) -> tuple[Tensor, ...]:
        """Host tensors for `count` frames from each row's `frame` on. Noise must not depend on how they are chunked."""

    def __call__(self, slots: Tensor, frames: Any, /, *inputs: Any) -> Tensor:
        """`frames` (batch, count, ...) are the token loop's, or None if there is none. Returns (batch, count, ...)."""


class Vocoder(Protocol):
    """One that needs later frames to sound a frame also has `lookahead`: the frames by which its sound is late."""

    state: StreamState
    sample_rate: int
    frame_samples: int

    def __call__(self, slots: Tensor, positions: Tensor, frames: Tensor, /) -> Tensor:
        """slots (batch,), positions (batch, n), frames (batch, n, ...) to (batch, n, samples) in fp32."""
