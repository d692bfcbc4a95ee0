"""One request on its way through the engine."""

from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from npu_tts.engine.parts import PromptSequence
from npu_tts.models import Chunk, Prompt

_AUDIBLE = 1e-3  # -60 dB. Speech whose loudest sample is below this is no speech


@dataclass(eq=False)
class Job:
    """It makes one pass for each prompt of its sequence, and another for a part that has to be made again."""

    sequence: PromptSequence
    first_chunk: int | None  # frames that a stream will wait for its first audio; None if the audio is wanted whole
    capacity: int  # the most KV positions of one request
    frames: int = 0
    chunks: deque[np.ndarray] = field(default_factory=deque)  # audio not yet collected, each (samples,)
    latents: list[np.ndarray] = field(default_factory=list)  # of all its frames, unless it is a stream
    finish: str | None = None  # at the end: "stop", "max_frames", "cancelled" or "error"
    error: str | None = None
    part: int = 0
    voice: np.ndarray | None = None  # the first part's latents once it is over, if other speech continues it
    heard_until: float | None = None  # when a listener who began at its first audio has played all that it has

    def __post_init__(self) -> None:
        self._samples = [0]  # of each part so far
        self._begin(self.sequence.prompts[0])

    def _begin(self, prompt: Prompt) -> None:
        self.prompt, self.audible = prompt, bool(prompt.fixed_frames)
        self._before = self.frames, len(self.chunks), len(self.latents)
        most = prompt.max_frames or self.frames + prompt.runaway_frames
        room = self.frames + min(self.capacity - prompt.overhead, prompt.most_frames or self.capacity)
        self.limit = min(most, room, self.sequence.cap or most)  # `frames` at which this pass ends

    @property
    def positions(self) -> int:
        """The most KV positions that this pass or a later one can need. A stream then never waits between its parts."""
        most = self.prompt.overhead + self.limit - self.frames
        voice = most if self.voice is None else len(self.voice)
        for later in self.sequence.prompts[self.part + 1 :]:
            frames = min(later.max_frames or later.runaway_frames, self.sequence.cap or self.capacity)
            most = max(most, later.overhead + voice * self.sequence.continues_first + frames)
        return min(most, self.capacity)

    @property
    def capped(self) -> bool:
        return self.frames in (self.prompt.max_frames, self.sequence.cap)

    @property
    def ran_away(self) -> bool:
        return not self.prompt.max_frames and self.pass_frames >= self.prompt.runaway_frames

    @property
    def pass_frames(self) -> int:
        return self.frames - self._before[0]

    @property
    def parts(self) -> int:
        return len(self.sequence.prompts)

    @property
    def ends(self) -> list[int]:
        """The sample at which each part that has begun ends."""
        return list(accumulate(self._samples))

    def add(self, chunk: Chunk) -> bool:
        """Keep as much as the limit allows. True if the model ended its speech within that."""
        room = self.limit - self.frames
        audio, whole = chunk.audio[:room], len(chunk.audio) <= room
        if len(audio):
            self.chunks.append(audio.ravel()[: audio.size - chunk.padding * whole])
            self.frames += len(audio)
            self._samples[-1] += len(self.chunks[-1])
            self.audible = self.audible or bool(np.abs(audio).max() >= _AUDIBLE)
        sets_voice = not self.part and (self.sequence.continues_first or self.sequence.adds_to_opening)
        if self.first_chunk is None or sets_voice:
            self.latents.append(chunk.latents[:room])
        if sets_voice and chunk.ended and whole:
            self.voice = np.concatenate(self.latents)
        return chunk.ended and whole

    def again(self, prompt: Prompt) -> None:
        """Forget this pass, and keep the parts before it."""
        self.frames, chunks, latents = self._before
        self.chunks, self.latents = deque(list(self.chunks)[:chunks]), self.latents[:latents]
        self._samples[-1], self.voice = 0, self.voice if self.part else None
        self._begin(prompt)

    def next_part(self) -> None:
        self.part += 1
        self._samples.append(0)
        prompt = self.sequence.prompts[self.part]
        self._begin(prompt.after(self.voice) if self.sequence.continues_first and self.voice is not None else prompt)
