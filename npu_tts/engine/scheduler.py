"""Decides which requests take the next step, for how many frames, and how many may run at all.

It looks at how much audio each listener has left, and at how long earlier steps took.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from npu_tts.graph import Buckets
from npu_tts.graph.buckets import at_least

_STEP_SECONDS = 0.23  # a new request waits for the step in progress, so a step should take no longer than this...
_STEP_AUDIO_SECONDS = 0.3  # ...but it makes at least this much audio, or its fixed costs would take the device's time
_BUSY_FOR_OWN_STEP = 0.875  # new streams get a step of their own while the device is busy for less than this share
_BUSY_FOR_ADMISSION = 0.9  # requests wait if they would make it busier than this. The rest is for the host and noise
_MARGIN = 1.2  # a first chunk lasts this many times as long as the next step is expected to take
_YOUNG_STEPS = 8  # a lone stream with long frames takes short steps until it is as long as this many whole ones
_FADE = 0.998  # for each step, so by a third in about 40 s
_UNEVEN_WEIGHT = 0.125  # of a step in the mean time, if steps differ much
_FIRST_STREAMS = 32  # that may begin before any step has been timed


class Candidate(NamedTuple):
    """A request that can take a step."""

    slot: int
    wanted: int  # the frames that it would take alone: a stream's chunks double from its first
    left: int  # the most frames that it can still use
    streamed: bool
    ahead: float | None  # the seconds of audio that its listener has left; None before its first audio


class Step(NamedTuple):
    slots: list[int]
    frames: int


class StepTimes:
    """Predicts the seconds of a step from those of earlier steps.

    A step that is thought too slow is never tried, so an error in that direction would stay. These rules avoid that.
    """

    def __init__(self, buckets: Buckets, weight: float = 0.5) -> None:
        self._batches, self._weight = buckets.batches, weight  # that of the newest step
        self._seconds: dict[tuple[int, int], float] = {}  # by batch size and frames

    def __bool__(self) -> bool:
        return bool(self._seconds)

    def record(self, rows: int, frames: int, seconds: float) -> None:
        """No step takes longer than in proportion to this one, and the times of smaller ones fade."""
        key = batch, _ = at_least(self._batches, rows), frames
        self._seconds[key] = seconds = (1 - self._weight) * self._seconds.get(key, seconds) + self._weight * seconds
        for (other, count), known in self._seconds.items():
            most = seconds * max(1, other / batch) * max(1, count / frames)
            self._seconds[other, count] = min(known * (_FADE if other < batch else 1), most)

    def __call__(self, rows: int, frames: int) -> float:
        """A step that has not run gets the most hopeful guess from those that have."""
        batch = at_least(self._batches, rows)
        if (known := self._seconds.get((batch, frames))) is not None:
            return known
        guesses = (each * frames / count * _growth(batch / other) for (other, count), each in self._seconds.items())
        return min(guesses, default=0)


def _growth(rows: float) -> float:
    """A few more rows cost less than in proportion. Many more may not, and a wrong guess would make streams stutter."""
    return rows if rows > 2 else math.sqrt(rows)


class Scheduler:
    """`frame_seconds` is the audio in a frame, or infinity if the frames are not audio.

    Only a token loop takes a replay for each frame. Without one, a chunk costs about the same at any size.
    If the steps are not `even`, the decoder decides who gets audio when. Then every request takes every step, and a
    step's time is a mean over many.
    """

    def __init__(self, buckets: Buckets, frame_seconds: float, has_token_loop: bool, even: bool = True) -> None:
        self._buckets, self._frame_seconds, self._even = buckets, frame_seconds, even
        self.times = StepTimes(buckets) if even else StepTimes(buckets, _UNEVEN_WEIGHT)
        self._rounded = buckets.chunk_within if has_token_loop else buckets.chunk_covering
        self._fewest_frames = buckets.chunk_covering(_STEP_AUDIO_SECONDS / frame_seconds)
        self._has_token_loop, self._others_go_next = has_token_loop, False

    def most_streams(self) -> int:
        """How many may run so that none stutters. If even one stream is slower than real time, a limit cannot help."""
        if not self.times:
            return min(_FIRST_STREAMS, self._buckets.batch_size)
        held = [n for n in self._buckets.batches if self._busy(n, self._steady_frames(n)) <= _BUSY_FOR_ADMISSION]
        return max(held, default=self._buckets.batch_size)

    def plan(self, candidates: Sequence[Candidate]) -> Step:
        """New streams get a short step of their own if the others can spare the time, or else join their step."""
        others_go_next, self._others_go_next = self._others_go_next, False
        new = [each for each in candidates if each.streamed and each.ahead is None]
        common = self._step_of(candidates)
        if len(candidates) == 1:  # its steps do not depend on any timing, so its rounding does not either
            return common._replace(frames=min(common.frames, self._most_frames_alone(candidates[0])))
        if not self._even:
            return common
        seconds = self.times(len(candidates), common.frames)
        listeners = [each.ahead for each in candidates if each.streamed and each.ahead is not None]
        if len(new) == len(candidates):
            return self._step_of(new, at_least_seconds=self.times(len(new), 2 * common.frames))
        if new and not others_go_next:
            own = self._step_of(new, at_least_seconds=seconds)
            both = self.times(len(new), own.frames) + seconds
            if both <= min([_BUSY_FOR_OWN_STEP * common.frames * self._frame_seconds, *listeners]):
                self._others_go_next = True
                return own
        if listeners and seconds > min(listeners):  # someone would stutter, so those with audio to spare sit out
            needy = [each for each in candidates if each.ahead is None or each.ahead < 2 * seconds]
            if needy and self.times(len(needy), common.frames) < seconds:
                return self._step_of(needy)
        return common

    def _step_of(self, candidates: Sequence[Candidate], at_least_seconds: float = 0) -> Step:
        """A step follows the request that wants the most frames, so a new stream does not shorten it."""
        buckets, rows = self._buckets, len(candidates)
        wanted, left = max(each.wanted for each in candidates), max(each.left for each in candidates)
        frames = max(self._rounded(wanted), buckets.chunk_covering(_MARGIN * at_least_seconds / self._frame_seconds))
        if rows > 1 and any(each.streamed for each in candidates):
            frames = min(frames, self._steady_frames(rows))
        # Only a vocoder's graphs have fixed chunk sizes.
        last = left if math.isinf(self._frame_seconds) else buckets.chunk_covering(left)
        return Step([each.slot for each in candidates], min(frames, last))

    def _most_frames_alone(self, alone: Candidate) -> int:
        """The frames of a step that come after the speech's end are wasted, which a short sentence notices."""
        steady = self._buckets.chunks[-1]
        young = alone.streamed and self._has_token_loop and alone.wanted < _YOUNG_STEPS * steady
        return self._buckets.chunk_covering(2 * self._fewest_frames) if young else steady

    def _steady_frames(self, rows: int) -> int:
        quick = (frames for frames in self._buckets.chunks if self.times(rows, frames) <= _STEP_SECONDS)
        return max([self._fewest_frames, *quick])

    def _busy(self, rows: int, frames: int) -> float:
        return self.times(rows, frames) / (frames * self._frame_seconds)
