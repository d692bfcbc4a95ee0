"""The Python API: `npu_tts.load(model)` and what it returns."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from npu_tts.engine.audio import read_clip, write_audio
from npu_tts.engine.engine import Engine
from npu_tts.engine.job import Job
from npu_tts.engine.parts import PromptSequence, plan
from npu_tts.errors import InputError, NpuTtsError, SynthesisError
from npu_tts.models import EncodedClip, Frontend, Prompt, Request

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Speech:
    audio: np.ndarray  # (samples,) fp32 within -1..1
    sample_rate: int
    frames: int
    seed: int  # gives this speech again
    finish: str  # "stop" if the model ended it, "max_frames" if the caller's cap did
    latents: np.ndarray  # (frames, ...): what the vocoder made the audio from
    parts: int = 1  # how many its text was split into

    @property
    def seconds(self) -> float:
        return len(self.audio) / self.sample_rate

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it whole or not at all, as the suffix says: .wav, .flac, .mp3 or .ogg."""
        write_audio(path, self.audio, self.sample_rate)


def capped(frames: int) -> str:
    return f"Note: the speech was stopped at the limit of {frames} frames."


def _opened(clip: Any) -> Any:
    """Reads a clip that is given as a path. Any other stays as it is."""
    if not isinstance(clip, str | os.PathLike):
        return clip
    return EncodedClip.load(clip) if os.fspath(clip).endswith(".safetensors") else read_clip(clip)


def prepare(frontend: Frontend, request: Request) -> Prompt:
    """Check a request and build its prompt."""
    return frontend.prepare(replace(request, ref_audio=_opened(request.ref_audio)))


def accepts(frontend: Frontend, request: Request) -> bool:
    try:
        prepare(frontend, request)
    except InputError:
        return False
    return True


class Synthesizer:
    """A loaded model. Threads may share one: their requests then share its steps.

    Each method takes a `Request`, or a text with the request's fields and the model's options as keywords.
    """

    def __init__(self, frontend: Frontend, engine: Engine) -> None:
        self.frontend, self.engine = frontend, engine
        self.sample_rate = engine.sample_rate

    def speak(self, text: str | Request, **settings: Any) -> Speech:
        """The whole utterance. Raises InputError or SynthesisError."""
        return self.speak_many([text], **settings)[0]

    def stream(self, text: str | Request, **settings: Any) -> Iterator[np.ndarray]:
        """The same audio as `speak`, in chunks as it is made. Closing the iterator frees its slot."""
        return self._chunks(self.plan(text, **settings))

    def speak_many(self, texts: Iterable[str | Request], **settings: Any) -> list[Speech]:
        """Each text's speech, in order, batched. The first failure is raised; `as_completed` goes on past one."""
        speeches = {}
        for index, result in self.as_completed(texts, **settings):
            if isinstance(result, NpuTtsError):
                raise result
            speeches[index] = result
        return [speeches[index] for index in range(len(speeches))]

    def as_completed(
        self, texts: Iterable[str | Request], **settings: Any
    ) -> Iterator[tuple[int, Speech | NpuTtsError]]:
        """Each text's index with its speech or its error, as it finishes. Texts are taken as slots come free."""
        if isinstance(texts, str):
            raise InputError("Give a list of texts, not one string.")
        jobs: dict[Job, int] = {}
        try:
            for index, text in enumerate(texts):
                try:
                    jobs[self.engine.submit(self.plan(text, **settings))] = index
                except InputError as error:
                    yield index, error
                while len(jobs) >= self.engine.buckets.batch_size:
                    yield from self._collect(jobs)
            while jobs:
                yield from self._collect(jobs)
        finally:
            self.engine.cancel(*jobs)

    def encode_clip(self, ref_audio: str | os.PathLike[str] | tuple[np.ndarray, int]) -> EncodedClip:
        """Encodes a clip for this model, to save or to pass as `ref_audio`."""
        return self.frontend.clips.whole(_opened(ref_audio))

    def decode(self, latents: np.ndarray) -> np.ndarray:
        """The audio of given latents, such as `Speech.latents`, from a vocoder in its initial state."""
        return self.engine.decode(np.asarray(latents))

    def plan(self, text: str | Request, **settings: Any) -> PromptSequence:
        """The checked prompts of a request, for `engine.submit`. There are several if its text has to be split."""
        if isinstance(text, Request) and settings:
            raise InputError(f"A Request holds its own settings. Move {', '.join(settings)} into it.")
        request = text if isinstance(text, Request) else Request.of(text, **settings)
        return plan(self.frontend, replace(request, ref_audio=_opened(request.ref_audio)), self.engine.buckets.capacity)

    def _collect(self, jobs: dict[Job, int]) -> list[tuple[int, Speech | NpuTtsError]]:
        return [(jobs.pop(job), self._result(job)) for job in self.engine.finished(jobs)]

    def _result(self, job: Job) -> Speech | NpuTtsError:
        if job.error:
            return SynthesisError(job.error)
        assert job.finish
        audio, latents = np.concatenate(job.chunks), np.concatenate(job.latents)
        return Speech(audio, self.sample_rate, job.frames, job.sequence.prompts[0].seed, job.finish, latents, job.parts)

    def _chunks(self, sequence: PromptSequence) -> Iterator[np.ndarray]:
        job = self.engine.submit(sequence, first_chunk=1)
        yield from self.engine.stream(job)
        if job.finish == "max_frames":
            logger.warning("%s", capped(job.frames))
