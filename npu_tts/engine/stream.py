"""What `Synthesizer.stream` returns."""

import logging
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from npu_tts.engine.audio import encode
from npu_tts.engine.conversion import Converter, Output
from npu_tts.engine.dictionary import open_dictionary
from npu_tts.engine.engine import Engine
from npu_tts.engine.job import Job
from npu_tts.engine.live import Piece, PieceCutter, Utterance
from npu_tts.engine.parts import PromptSequence
from npu_tts.engine.subtitles import Segment, segments_of
from npu_tts.errors import InputError
from npu_tts.models import Frontend, Request
from npu_tts.models.output import CONTAINERS, RAW

logger = logging.getLogger(__name__)


def capped(frames: int) -> str:
    return f"Note: the speech was stopped at the limit of {frames} frames."


def segments(job: Job, converter: Converter, start: float = 0.0) -> list[Segment]:
    """Those of a finished job whose audio begins at `start` seconds."""
    ends = (start + converter.position(end) / converter.rate for end in job.ends)
    return segments_of(job.sequence.texts, ends, start)


class Stream(Iterator[Any]):
    """An iterator of chunks: float32 arrays, or bytes if the request has a `format`. Closing it frees its slot."""

    def __init__(self, engine: Engine, output: Output, seed: int) -> None:
        if output.format in CONTAINERS:
            raise InputError(f"A stream has no header, so its format is one of {', '.join(RAW)}, not {output.format}.")
        self.sample_rate, self.seed = output.rate(engine.sample_rate), seed
        self.segments: list[Segment] = []  # of the text that has been spoken so far
        self._chunks: Generator[Any, None, Any]

    # The generators below must not refer to the stream. An abandoned stream then frees its slot at once.

    @classmethod
    def of_text(cls, engine: Engine, sequence: PromptSequence) -> "Stream":
        stream = cls(engine, sequence.output, sequence.prompts[0].seed)
        stream._chunks = _whole_text(engine, sequence, stream.segments)
        return stream

    @classmethod
    def of_pieces(cls, engine: Engine, frontend: Frontend, request: Request, texts: Iterable[str]) -> "Stream":
        """`request` gives the settings. Its own text is not spoken."""
        stream = cls(engine, Output.of(frontend, request), request.draw_seed())
        stream._chunks = _live_text(engine, frontend, replace(request, seed=stream.seed), texts, stream.segments)
        return stream

    def __next__(self) -> Any:
        return next(self._chunks)

    def close(self) -> None:
        self._chunks.close()


def _speak(engine: Engine, sequence: PromptSequence, heard: list[Segment]) -> Generator[Any, None, Job]:
    converter, format = Converter(sequence.output, engine.sample_rate), sequence.output.format
    job = engine.submit(sequence, first_chunk=1)
    with closing(engine.stream(job)) as chunks:
        for audio in converter.stream(chunks):
            yield encode(audio, converter.rate, format) if format else audio
    heard += segments(job, converter, heard[-1].end if heard else 0.0)
    return job


def _whole_text(engine: Engine, sequence: PromptSequence, heard: list[Segment]) -> Generator[Any, None, None]:
    job = yield from _speak(engine, sequence, heard)
    if job.finish == "max_frames":
        logger.warning("%s", capped(job.frames))


def _pieces(request: Request, texts: Iterable[str]) -> Iterator[Piece]:
    cutter = PieceCutter(open_dictionary(request.dictionary))
    for text in texts:
        yield from cutter.feed(text)
    yield from cutter.finish()


def _live_text(
    engine: Engine, frontend: Frontend, request: Request, texts: Iterable[str], heard: list[Segment]
) -> Generator[Any, None, None]:
    """The text is read on the caller's thread, between two jobs. So a wait for it holds neither a slot nor a lock."""
    utterance, frames, unfinished = Utterance(), 0, False
    for piece in _pieces(request, texts):
        if heard:
            heard[-1] = heard[-1]._replace(text=heard[-1].text + piece.closing)
        if not piece.text:
            continue
        left = request.max_frames and request.max_frames - frames
        if left != 0:
            one = replace(request, text=piece.text, max_frames=left)
            sequence, first = utterance.plan(frontend, one, engine.buckets.capacity), len(heard)
            job = yield from _speak(engine, sequence, heard)
            utterance.spoken(sequence, job.voice)
            if unfinished:  # a segment is a sentence, and the piece before this one was only a clause
                before, after = heard[first - 1], heard.pop(first)
                gap = " " * piece.text[0].isspace()
                heard[first - 1] = Segment(before.text + gap + after.text, before.start, after.end)
            frames, unfinished = frames + job.frames, not piece.ends_sentence
        if left == 0 or job.finish == "max_frames":
            logger.warning("%s", capped(frames))
            return
    if not heard:
        raise InputError("The text is empty. It ended before it had anything to say.")
