"""The work of `npu-tts speak`. It imports torch, which `--help` should not wait for."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import numpy as np
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from npu_tts.cli.speak_files import Files
from npu_tts.engine import Synthesizer
from npu_tts.engine.audio import pcm16, wav_writer, write_audio
from npu_tts.engine.synthesizer import capped
from npu_tts.errors import InputError, NpuTtsError, SynthesisError
from npu_tts.models import Request
from npu_tts.platform.host import in_dry_run
from npu_tts.tracing import stage

logger = logging.getLogger(__name__)

Lines = list[tuple[int, str, Path]]  # each text, between its line's number and its file


def _pace(seconds: float, started: float) -> str:
    """A dry run's clock says nothing about a card."""
    pace = "" if in_dry_run() else f", RTF {(time.perf_counter() - started) / seconds:.3f}"
    return f"{seconds:.2f} s of audio{pace}"


@contextmanager
def _sink(output: Path, sample_rate: int, files: Files, text: str) -> Iterator[Callable[[np.ndarray], None]]:
    @stage("audio writing")
    def to_stdout(audio: np.ndarray) -> None:
        sys.stdout.buffer.write(pcm16(audio))
        sys.stdout.buffer.flush()

    if str(output) == "-":
        yield to_stdout
        return
    output.parent.mkdir(parents=True, exist_ok=True)
    with wav_writer(output, sample_rate, files.request(text)) as write:
        yield write
        files.is_done(output, text)  # another program may have taken the name meanwhile
    click.echo(output)


def speak_one(
    synthesizer: Synthesizer, text: str, settings: dict[str, Any], output: Path, files: Files, stream: bool
) -> None:
    settings = settings | {"seed": Request.of(text, **settings).draw_seed()}
    started, samples = time.perf_counter(), 0
    with _sink(output, synthesizer.sample_rate, files, text) as write:
        if stream:
            for chunk in synthesizer.stream(text, **settings):
                if not samples and not in_dry_run():
                    logger.info("First audio after %.0f ms", 1000 * (time.perf_counter() - started))
                write(chunk)
                samples += len(chunk)
        else:
            speech = synthesizer.speak(text, **settings)
            if speech.parts > 1:
                logger.info("The text was split into %d parts.", speech.parts)
            if speech.finish == "max_frames":
                logger.info("%s", capped(speech.frames))
            write(speech.audio)
            samples = len(speech.audio)
    logger.info("%s, seed %d", _pace(samples / synthesizer.sample_rate, started), settings["seed"])


def left_to_do(lines: list[tuple[int, str]], folder: Path, files: Files) -> Lines:
    """Finished files are listed on stdout now, so that a resumed job prints the same paths as a whole one."""
    paths = files.numbered(folder, len(lines))
    done = {path for path, (_, text) in zip(paths, lines, strict=True) if files.is_done(path, text)}
    if done:
        click.echo("\n".join(map(str, sorted(done))))
        logger.info("Skipping %d of %d texts, which an earlier run of this job finished.", len(done), len(lines))
    return [(*line, path) for line, path in zip(lines, paths, strict=True) if path not in done]


def speak_lines(synthesizer: Synthesizer, lines: Lines, settings: dict[str, Any], folder: Path, files: Files) -> None:
    """Each text is written as soon as it is whole, so a failure or an interrupt loses nothing finished."""
    folder.mkdir(parents=True, exist_ok=True)
    started, seconds = time.perf_counter(), 0.0
    failures: dict[int, NpuTtsError] = {}
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns, console=console, redirect_stdout=sys.stdout.isatty(), disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Speaking", total=len(lines))
        for done, (index, result) in enumerate(synthesizer.as_completed((line[1] for line in lines), **settings), 1):
            number, text, path = lines[index]
            if isinstance(result, NpuTtsError):
                failures[number] = result
                outcome = f"failed: {result}" + f" {path} is from an earlier run." * path.exists()
            else:
                files.is_done(path, text)  # another program may have taken the name meanwhile
                write_audio(path, result.audio, result.sample_rate, files.request(text))
                sys.stdout.write(f"{path}\n")
                sys.stdout.flush()
                seconds += result.seconds
                outcome = f"{result.seconds:.2f} s, seed {result.seed}"
                outcome += f". {capped(result.frames)}" if result.finish == "max_frames" else ""
            console.print(f"[{done}/{len(lines)}] line {number}: {outcome}")
            bar.advance(task)
    if seconds:
        logger.info("%s", _pace(seconds, started))
    if failures:
        kind = InputError if all(isinstance(error, InputError) for error in failures.values()) else SynthesisError
        numbers = ", ".join(map(str, sorted(failures)))
        raise kind(f"{len(failures)} of {len(lines)} texts failed (line {numbers}). The others are in {folder}.")
