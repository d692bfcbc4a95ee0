"""The Python API: `npu_tts.load(model)` and what it returns."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from npu_tts.engine import subtitles
from npu_tts.engine.audio import encode, read_clip, write_audio
from npu_tts.engine.conversion import Converter, Output
from npu_tts.engine.dictionary import open_dictionary
from npu_tts.engine.engine import Engine
from npu_tts.engine.job import Job
from npu_tts.engine.parts import PromptSequence, plan
from npu_tts.engine.rewriting import rewrite
from npu_tts.engine.stream import Stream, segments
from npu_tts.errors import InputError, NpuTtsError, SynthesisError
from npu_tts.models import EncodedClip, Frontend, Prompt, Request
from npu_tts.platform.outputs import write_text

TRIAL_TEXT = "Trial"  # stands for a text that is not known yet, when the settings of its request are checked


@dataclass(frozen=True, eq=False)
class Speech:
    audio: np.ndarray  # (samples,) fp32 within -1..1
    sample_rate: int
    frames: int
    seed: int  # gives this speech again
    finish: str  # "stop" if the model ended it, "max_frames" if the caller's cap did
    latents: np.ndarray  # (frames, ...): what the vocoder made the audio from
    parts: int = 1  # how many its text was split into
    segments: tuple[subtitles.Segment, ...] = ()  # sentences that were spoken in one pass share a segment
    format: str | None = None  # the request's

    @property
    def seconds(self) -> float:
        return len(self.audio) / self.sample_rate

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Write it whole or not at all. With no format, the suffix chooses: .wav, .flac, .mp3 or .ogg."""
        write_audio(path, *self._for(format or self.format), format=format or self.format)

    def encode(self, format: str | None = None) -> bytes:
        """The bytes of a file in this format, or else in the request's, or else in WAV."""
        return encode(*self._for(format or self.format), format or self.format or "wav")

    def save_subtitles(self, path: str | os.PathLike[str]) -> None:
        """Write the segments as the suffix says: .srt or .vtt."""
        write_text(Path(path), subtitles.render(self.segments, subtitles.kind_of(path)))

    def _for(self, format: str | None) -> tuple[np.ndarray, int]:
        """The audio at a rate that the format has."""
        converter = Converter(Output(format=format), self.sample_rate)
        return converter(self.audio, last=True), converter.rate


def _opened(clip: Any) -> Any:
    """Reads a clip that is given as a path. Any other stays as it is."""
    if not isinstance(clip, str | os.PathLike):
        return clip
    return EncodedClip.load(clip) if os.fspath(clip).endswith(".safetensors") else read_clip(clip)


def prepare(frontend: Frontend, request: Request) -> Prompt:
    """Check a request and build its prompt."""
    return frontend.prepare(rewrite(frontend, replace(request, ref_audio=_opened(request.ref_audio)))[0])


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

    def __init__(self, frontend: Frontend, engine: Engine, dictionary: Any = None) -> None:
        self.frontend, self.engine, self._dictionary = frontend, engine, open_dictionary(dictionary)
        self.sample_rate = engine.sample_rate

    def speak(self, text: str | Request, **settings: Any) -> Speech:
        """The whole utterance. Raises InputError or SynthesisError."""
        return self.speak_many([text], **settings)[0]

    def stream(self, text: str | Request | Iterable[str], **settings: Any) -> Stream:
        """The same audio as `speak`, in chunks as it is made. Closing the iterator frees its slot.

        `text` may also be an iterable of strings, such as a language model's tokens. Speech then starts at the first
        clause, and more text is read each time that the audio so far has been taken.
        A model whose stream differs from its whole speech says so on its page.
        """
        if isinstance(text, str | bytes | Request) or not isinstance(text, Iterable):
            return Stream.of_text(self.engine, self.plan(text, **settings))
        request = self._request(TRIAL_TEXT, settings)
        prepare(self.frontend, request)
        return Stream.of_pieces(self.engine, self.frontend, request, text)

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
        return plan(self.frontend, self._request(text, settings), self.engine.buckets.capacity)

    def _request(self, text: str | Request, settings: dict[str, Any]) -> Request:
        """The request, with the files that it names read."""
        if isinstance(text, Request) and settings:
            raise InputError(f"A Request holds its own settings. Move {', '.join(settings)} into it.")
        request = text if isinstance(text, Request) else Request.of(text, **settings)
        dictionary = self._dictionary | open_dictionary(request.dictionary)
        return replace(request, ref_audio=_opened(request.ref_audio), dictionary=dictionary)

    def _collect(self, jobs: dict[Job, int]) -> list[tuple[int, Speech | NpuTtsError]]:
        return [(jobs.pop(job), self._result(job)) for job in self.engine.finished(jobs)]

    def _result(self, job: Job) -> Speech | NpuTtsError:
        if job.error:
            return SynthesisError(job.error)
        assert job.finish
        converter = Converter(job.sequence.output, self.sample_rate)
        return Speech(
            converter(np.concatenate(job.chunks), last=True),
            converter.rate,
            job.frames,
            job.sequence.prompts[0].seed,
            job.finish,
            np.concatenate(job.latents),
            job.parts,
            tuple(segments(job, converter)),
            job.sequence.output.format,
        )
