"""Loads the fast and the plain engine, and runs requests through them while recording each choice."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from npu_tts.engine import load
from npu_tts.engine.selfcheck.check import using_policy
from npu_tts.engine.synthesizer import prepare
from npu_tts.errors import SynthesisError
from npu_tts.models import Request
from npu_tts.models.probe import Probe, Tape
from npu_tts.options import PATH_GROUPS
from npu_tts.verify.operators import Recorder

_PLAIN = {"batch_size": 1, **dict.fromkeys((*PATH_GROUPS, "strict", "self_check"), False)}


@dataclass(frozen=True, eq=False)
class Run:
    request: Request
    audio: np.ndarray
    tape: Tape
    latents: np.ndarray | None = None  # a stream keeps none


class Recorded:
    """A loaded model whose choices are recorded. `options` are the keywords of `load`."""

    def __init__(self, folder: Path, **options: Any) -> None:
        self._probe = Probe()
        with self._probe.attaching(), using_policy(Recorder):
            self.synthesizer = load(folder, **options)
        self.engine = self.synthesizer.engine

    def together(self, requests: Sequence[Request], script: Tape | None = None) -> list[Run]:
        """Queue all requests before the first step. They go directly to the engine, so no text is split."""
        prompts = [prepare(self.synthesizer.frontend, request) for request in requests]
        jobs = []
        try:
            with self._probe.recording(script or ()) as tapes:
                for prompt in prompts:
                    jobs.append(self.engine.submit(prompt))
                self.engine.admit_together()  # or a short case could end before it fills its bucket
                while not all(job.finish for job in jobs):
                    self.engine.step()
        finally:
            for job in jobs:
                self.engine.cancel(job)
        if failed := next((job for job in jobs if job.error), None):
            raise SynthesisError(failed.error)
        return [
            Run(request, np.concatenate(job.chunks), tapes[job.prompt.seed], np.concatenate(job.latents))
            for request, job in zip(requests, jobs, strict=True)
        ]

    def streamed(self, request: Request) -> Run:
        with self._probe.recording() as tapes:
            audio = np.concatenate(list(self.synthesizer.stream(request)))
        return Run(request, audio, next(iter(tapes.values()), []))

    def following(self, run: Run) -> Run:
        """Run the same request alone and not streamed, and force it to make the choices of `run`."""
        return self.together([run.request], run.tape)[0]


def plain_beside(folder: Path, **options: Any) -> Recorded:
    """Load the model in eager PyTorch with a batch of one, so that a fault at one batch size is not in both paths."""
    return Recorded(folder, **options | _PLAIN)
