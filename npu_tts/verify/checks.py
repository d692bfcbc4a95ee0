"""The checks that compare runs step by step. Each has cases, and a case gives an outcome."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch

from npu_tts.models import Request
from npu_tts.models.probe import Choice
from npu_tts.models.stages import PromptStage
from npu_tts.verify.measures import Measures, Outcome, is_precise, of_audio, of_latents, of_steps
from npu_tts.verify.operators import Recorder
from npu_tts.verify.paths import Recorded, Run
from npu_tts.verify.work import Work

REPEATS = 4
_LONGEST_TEXT = 2


class Case(NamedTuple):
    check: str
    name: str
    run: Callable[[], Outcome]


def _fed_back(choice: Choice) -> torch.Tensor:
    return choice.scores if choice.picked is None else choice.picked


@dataclass(frozen=True)
class Checks:
    fast: Recorded
    plain: Recorded
    work: Work
    tolerance: float
    forced_frames: int  # of each row of a batch
    whole_frames: int  # at most, of a speech that is streamed or repeated

    def cases(self) -> Iterator[Case]:
        engine = self.fast.engine
        buckets, target = engine.buckets, engine.target
        if not is_precise(target):
            assert isinstance(target.policy, Recorder)
            for path in sorted(target.policy.uses):
                yield Case("form", path, partial(target.policy.judge, path, target.device))
        # One past a bucket is the most padding that the next can have. One past the last waits, and reuses a slot.
        for size in sorted({size + past for size in buckets.batches for past in (0, 1)}):
            yield Case("steps", f"batch of {size}", partial(self.batch, size))
        for over, length in pairwise(buckets.lengths if engine.has_token_loop else ()):
            yield Case("steps", f"KV length {length}", partial(self.length, over, length))
        if stage := engine.prompt_stage:
            for over, length in pairwise((0, *stage.lengths)):
                yield Case("steps", f"prompt length {length}", partial(self.prompt_length, stage, over, length))
        for voice in self.work.voices:
            yield Case("stream", voice, partial(self.stream, voice))
        for voice in list(self.work.voices)[:2]:
            yield Case("repeat", voice, partial(self.repeat, voice))

    def batch(self, size: int) -> Outcome:
        return self._forced(self.work.rows(size, self.forced_frames))

    def length(self, over: int, length: int) -> Outcome:
        """A long prompt beside a short one, whose mask must hide most of the bucket."""
        long = self.work.long(over, length - self.forced_frames, self.forced_frames, self.fast.engine.family)
        if long is None:
            return Outcome(note="No text gives a prompt of this length with room for its frames.")
        return self._forced([long, self.work.request(1, self.forced_frames)])

    def prompt_length(self, stage: PromptStage, over: int, length: int) -> Outcome:
        """Two sentences in one bucket of the prompt stage: the shortest that it takes, and the longest."""
        fitting = self.work.sentences(stage.length, over, length, self.forced_frames)
        return self._forced(fitting) if fitting else Outcome(note="No text gives a prompt of this length.")

    def stream(self, voice: str) -> Outcome:
        request, outcome = self.work.request(_LONGEST_TEXT, self.whole_frames, voice), Outcome()
        (whole,) = self.fast.together([request])
        self._again(outcome, self.fast.streamed(request), whole)
        return outcome

    def repeat(self, voice: str) -> Outcome:
        """Between the runs, other requests use the slot: ever more of them, in every voice."""
        request, outcome = self.work.request(0, self.whole_frames, voice), Outcome()
        (first,) = self.fast.together([request])
        for turn in range(1, REPEATS):
            self.fast.together(self.work.rows(turn, self.forced_frames)[::-1])
            self._again(outcome, self.fast.together([request])[0], first, f"run {turn + 1}")
        return outcome

    def _forced(self, requests: list[Request]) -> Outcome:
        outcome = Outcome()
        for row, run in enumerate(self.fast.together(requests), 1):
            outcome.add(self._apart(run, self.plain.following(run)), f"row {row}")
        return outcome

    def _apart(self, got: Run, want: Run) -> Measures:
        return (
            of_steps(got.tape, want.tape, self.tolerance)
            | of_latents(got.latents, want.latents, self.tolerance)
            | of_audio(got.audio, want.audio, self.fast.engine.frame_samples, self.tolerance)
        )

    def _again(self, outcome: Outcome, run: Run, first: Run, where: str = "") -> None:
        """Judge a second run of one request.

        A card need not add in the same order twice. So a run that parts from the first is not wrong for that alone, and
        the plain path follows it to see.
        """
        pairs = zip(run.tape, first.tape, strict=False)
        parted = next(((a, b) for a, b in pairs if not torch.equal(_fed_back(a), _fed_back(b))), None)
        if parted is None:
            outcome.add(self._apart(run, first), where)
        elif torch.equal(parted[0].scores, parted[1].scores):
            outcome.error = f"The same seed and the same scores gave another choice of the {parted[0].name}."
        else:
            outcome.note = "The runs were not bit for bit the same, so the plain path was the judge."
            outcome.add(self._apart(run, self.plain.following(run)), where)
