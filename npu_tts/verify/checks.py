"""The checks that compare two runs step by step. Each check has several cases, and each case gives an `Outcome`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch

from npu_tts.engine.parts import cut
from npu_tts.engine.synthesizer import accepts
from npu_tts.models import Request
from npu_tts.models.probe import Choice, paired
from npu_tts.models.stages import PromptStage
from npu_tts.ops import SAMPLING
from npu_tts.ops.contract import HALF
from npu_tts.ops.site import REFERENCE
from npu_tts.verify.measures import Measures, Outcome, is_precise, of_audio, of_latents, of_steps
from npu_tts.verify.operators import Recorder
from npu_tts.verify.paths import Recorded, Run
from npu_tts.verify.work import Work

REPEATS = 4
_LONGEST_TEXT = 2


class CheckCase(NamedTuple):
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
    whole_frames: int  # the most frames of a speech that is streamed or repeated

    def cases(self) -> Iterator[CheckCase]:
        engine = self.fast.engine
        buckets, target = engine.buckets, engine.target
        if not is_precise(target):
            assert isinstance(target.policy, Recorder)
            for path in sorted(target.policy.uses):
                yield CheckCase("form", path, partial(target.policy.judge, path, target.device))
        # One row more than a bucket gives the next bucket its most padding. After the last, that row must reuse a slot.
        for size in sorted({size + past for size in buckets.batches for past in (0, 1)}):
            yield CheckCase("steps", f"batch of {size}", partial(self.batch, size))
        for over, length in pairwise(buckets.lengths if engine.has_token_loop else ()):
            yield CheckCase("steps", f"KV length {length}", partial(self.length, over, length))
        if stage := engine.prompt_stage:
            for over, length in pairwise((0, *stage.lengths)):
                yield CheckCase("steps", f"prompt length {length}", partial(self.prompt_length, stage, over, length))
        for voice in self.work.voices:
            yield CheckCase("stream", voice, partial(self.stream, voice))
        for voice in list(self.work.voices)[:2]:
            yield CheckCase("repeat", voice, partial(self.repeat, voice))

    def batch(self, size: int) -> Outcome:
        return self._teacher_forced(self.work.rows(size, self.forced_frames))

    def length(self, over: int, length: int) -> Outcome:
        """Run a long prompt beside a short one. The mask of the short one must hide most of the bucket."""
        long = self.work.long(over, length - self.forced_frames, self.forced_frames, self.fast.engine.family)
        if long is None:
            return Outcome(note="No text gives a prompt of this length with room for its frames.")
        return self._teacher_forced([long, self.work.request(1, self.forced_frames)])

    def prompt_length(self, stage: PromptStage, over: int, length: int) -> Outcome:
        """Run the shortest and the longest sentence that fall in one bucket of the prompt stage."""
        fitting = self.work.sentences(stage.length, over, length, self.forced_frames)
        return self._teacher_forced(fitting) if fitting else Outcome(note="No text gives a prompt of this length.")

    def stream(self, voice: str) -> Outcome:
        request, outcome = self._comparable(self.work.request(_LONGEST_TEXT, self.whole_frames, voice)), Outcome()
        request = replace(request, options={**request.options, **self.fast.engine.family.streaming_options})
        if most := getattr(frontend := self.fast.synthesizer.frontend, "pass_tokens", None):
            request = replace(request, text=cut(frontend, request, most // 2)[0])  # only the stream would be split
        (whole,) = self.fast.together([request])
        self._compare_runs(outcome, self.fast.streamed(request), whole)
        return outcome

    def repeat(self, voice: str) -> Outcome:
        """Repeat one request. Between its runs, a growing number of other requests use the slots, in every voice."""
        request, outcome = self._comparable(self.work.request(0, self.whole_frames, voice)), Outcome()
        (first,) = self.fast.together([request])
        for turn in range(1, REPEATS):
            self.fast.together(self.work.rows(turn, self.forced_frames)[::-1])
            self._compare_runs(outcome, self.fast.together([request])[0], first, f"run {turn + 1}")
        return outcome

    def _comparable(self, request: Request) -> Request:
        """Switch top-p off where two right samplers would often disagree.

        In half precision, many logits tie. At the edge of top-p the vendor's filter keeps only some of those, and the
        reference keeps all. One token more moves the running sum of every later one. The `form` check covers top-p.
        """
        target = self.fast.engine.target
        splits_ties = any(
            each.operator == SAMPLING.name and each.implementation != REFERENCE for each in target.choices
        )
        changed = replace(request, options={**request.options, "top_p": 1.0})
        matters = splits_ties and target.device.type == "npu" and target.dtype in HALF
        return changed if matters and accepts(self.fast.synthesizer.frontend, changed) else request

    def _teacher_forced(self, requests: list[Request]) -> Outcome:
        outcome = Outcome()
        for row, run in enumerate(self.fast.together([*map(self._comparable, requests)]), 1):
            outcome.add(self._measures(run, self.plain.following(run)), f"row {row}")
        return outcome

    def _measures(self, got: Run, want: Run) -> Measures:
        return (
            of_steps(got.tape, want.tape, self.tolerance)
            | of_latents(got.latents, want.latents, self.tolerance)
            | of_audio(got.audio, want.audio, self.fast.engine.frame_samples, self.tolerance)
        )

    def _compare_runs(self, outcome: Outcome, run: Run, first: Run, where: str = "") -> None:
        """Compare a second run of a request with the first.

        A card may add in a different order each time, so two correct runs can sample different ids. If they do, the
        second run is compared with the plain path instead.
        """
        pairs = paired(run.tape, first.tape)
        differing = next(((a, b) for a, b in pairs if not torch.equal(_fed_back(a), _fed_back(b))), None)
        if differing is None:
            outcome.add(self._measures(run, first), where)
        elif torch.equal(differing[0].scores, differing[1].scores):
            outcome.error = f"The same seed and the same scores gave another choice of the {differing[0].name}."
        else:
            outcome.note = "The runs were not bit for bit the same, so the later run was compared with the plain path."
            outcome.add(self._measures(run, self.plain.following(run)), where)
