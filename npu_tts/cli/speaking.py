"""The work of `npu-tts speak` for one text. It imports torch, which `--help` should not wait for."""

import codecs
import logging
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, count
from pathlib import Path
from typing import Any, cast

import click
import numpy as np

from npu_tts.cli.speak_files import Files, Task
from npu_tts.engine import Segment, Synthesizer
from npu_tts.engine.audio import encode
from npu_tts.engine.stream import Stream, capped
from npu_tts.engine.synthesizer import TRIAL_TEXT
from npu_tts.engine.textfile import ADVICE, encoding_of
from npu_tts.errors import InputError, NpuTtsError
from npu_tts.models import Request
from npu_tts.models.output import RAW, rate_for
from npu_tts.platform.host import in_dry_run
from npu_tts.tracing import stage

logger = logging.getLogger(__name__)


def pace(seconds: float, started: float) -> str:
    """A dry run's clock says nothing about a card."""
    rtf = "" if in_dry_run() else f", RTF {(time.perf_counter() - started) / seconds:.3f}"
    return f"{seconds:.2f} s of audio{rtf}"


def _stdin(encoding: str | None) -> Iterator[str]:
    """Yields what has arrived, without waiting for a line's end. A character may be split between two reads."""
    reads = iter(cast(Any, sys.stdin.buffer).read1, b"")
    start = next(reads, b"")
    encoding, line = encoding_of(start, encoding), 1
    decoder = codecs.getincrementaldecoder(encoding)()
    for data in chain([start], reads, [b""]):
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeError as error:
            line += data.count(b"\n", 0, getattr(error, "start", 0))
            raise InputError(f"Line {line} of stdin is not {encoding}. {ADVICE}") from None
        line += text.count("\n")
        yield text.replace("\ufeff", "").replace("\r", "\n").replace("\xa0", " ")


@stage("audio writing")
def _to_stdout(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


class Single:
    """A `text` of - is read from stdin, and an `output` of - is stdout."""

    count = 1

    def __init__(
        self,
        text: str,
        encoding: str | None,
        settings: dict[str, Any],
        output: Path,
        subtitles: Path | None,
        files: Files,
        stream: bool,
    ) -> None:
        self._live, self._encoding, self._files = text == "-", encoding, files
        self._streamed, self._format = stream or self._live, settings.get("format") or "pcm"
        self.trial = Request.of(TRIAL_TEXT if self._live else text, **settings)
        self._task = Task(text, settings, None if str(output) == "-" else output, subtitles)
        if self._streamed and not self._task.audio and self._format not in RAW:
            raise InputError(f"A stream on stdout has no header. Give --format {', '.join(RAW)}, or name a file.")
        files.check(self._task)

    def speak(self, synthesizer: Synthesizer) -> None:
        started = time.perf_counter()
        rate = rate_for(self.trial.format, self.trial.sample_rate or synthesizer.sample_rate)
        settings = self._task.settings | {"seed": self.trial.draw_seed(), "sample_rate": rate, "format": None}
        if self._streamed:
            stream = synthesizer.stream(self._read() if self._live else self._task.text, **settings)
            seconds = self._write_stream(stream, started)
        else:
            speech = synthesizer.speak(self._task.text, **settings)
            if speech.parts > 1:
                logger.info("The text was split into %d parts.", speech.parts)
            if speech.finish == "max_frames":
                logger.info("%s", capped(speech.frames))
            if not self._task.audio:
                _to_stdout(speech.encode(self._format))
            self._write(self._task, speech.audio, rate, speech.segments)
            seconds = speech.seconds
        # The time of a text from stdin includes the waits for its writer.
        logger.info(
            "%s, seed %d", f"{seconds:.2f} s of audio" if self._live else pace(seconds, started), settings["seed"]
        )

    def _read(self) -> Iterator[str]:
        self._task = self._task._replace(text="")
        for text in _stdin(self._encoding):
            if self._task.audio or self._task.subtitles:
                self._task = self._task._replace(text=self._task.text + text)
            yield text

    def _write_stream(self, stream: Stream, started: float) -> float:
        chunks, samples = [np.zeros(0, np.float32)], 0
        try:
            with closing(stream):
                for chunk in stream:
                    if not samples and not in_dry_run():
                        logger.info("First audio after %.0f ms", 1000 * (time.perf_counter() - started))
                    samples += len(chunk)
                    if self._task.audio:
                        chunks.append(chunk)
                    else:
                        _to_stdout(encode(chunk, stream.sample_rate, self._format))
        except (NpuTtsError, KeyboardInterrupt):
            self._keep_finished(np.concatenate(chunks), stream)
            raise
        self._write(self._task, np.concatenate(chunks), stream.sample_rate, stream.segments)
        return samples / stream.sample_rate

    def _keep_finished(self, audio: np.ndarray, stream: Stream) -> None:
        """Text from stdin cannot be read again. So its finished speech is saved, under a name of its own."""
        if self._live and stream.segments and (output := self._task.audio):
            names = (output.with_stem(f"{output.stem}.partial{number or ''}") for number in count())
            path = next(name for name in names if not name.exists())
            end = round(stream.segments[-1].end * stream.sample_rate)
            self._files.write(self._task._replace(audio=path, subtitles=None), audio[:end], stream.sample_rate, ())
            logger.warning("The speech that was finished is in %s.", path)

    def _write(self, task: Task, audio: np.ndarray, rate: int, segments: Sequence[Segment]) -> None:
        self._files.write(task, audio, rate, segments)
        for path in filter(None, (task.audio, task.subtitles)):
            click.echo(path, err=not task.audio)
