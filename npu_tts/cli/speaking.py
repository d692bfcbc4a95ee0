"""The work of `npu-tts speak`. It imports torch, which `--help` should not wait for."""

import logging
import os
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

from npu_tts.engine import Synthesizer
from npu_tts.engine.audio import pcm16, wav_writer
from npu_tts.engine.synthesizer import capped
from npu_tts.errors import InputError, NpuTtsError, SynthesisError
from npu_tts.models import Request
from npu_tts.platform.host import in_dry_run
from npu_tts.profiler import stage

logger = logging.getLogger(__name__)

Lines = list[tuple[int, str]]


def check_output(output: Path, folder: bool) -> None:
    """Refuse now what would otherwise fail after the synthesis."""
    if str(output) == "-":
        return
    if output.exists() and output.is_dir() != folder:
        raise InputError(f"-o needs a {'folder' if folder else 'file'} here, and {output} is not one.")
    if not folder and output.suffix.lower() in (".mp3", ".flac", ".ogg", ".opus", ".m4a", ".aac"):
        raise InputError(f"speak writes WAV, not {output.suffix}. Name a .wav file.")
    place = output if folder else output.parent
    nearest = next(path for path in (place, *place.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{output} cannot be written: {nearest} is not a folder that this user may write to.")


def _pace(seconds: float, started: float) -> str:
    """A dry run's clock says nothing about a card."""
    pace = "" if in_dry_run() else f", RTF {(time.perf_counter() - started) / seconds:.3f}"
    return f"{seconds:.2f} s of audio{pace}"


@contextmanager
def _sink(output: Path, sample_rate: int) -> Iterator[Callable[[np.ndarray], None]]:
    @stage("audio writing")
    def to_stdout(audio: np.ndarray) -> None:
        sys.stdout.buffer.write(pcm16(audio))
        sys.stdout.buffer.flush()

    if str(output) == "-":
        yield to_stdout
        return
    output.parent.mkdir(parents=True, exist_ok=True)
    with wav_writer(output, sample_rate) as write:
        yield write
    click.echo(output)


def speak_one(synthesizer: Synthesizer, text: str, settings: dict[str, Any], output: Path, stream: bool) -> None:
    settings = settings | {"seed": Request.of(text, **settings).draw_seed()}
    started, samples = time.perf_counter(), 0
    with _sink(output, synthesizer.sample_rate) as write:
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


def speak_lines(synthesizer: Synthesizer, lines: Lines, settings: dict[str, Any], folder: Path) -> None:
    """The n-th text becomes n.wav as soon as it is whole, so a failure or an interrupt loses nothing finished."""
    folder.mkdir(parents=True, exist_ok=True)
    digits = max(4, len(str(len(lines))))
    started, seconds = time.perf_counter(), 0.0
    failures: dict[int, NpuTtsError] = {}
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *columns, console=console, redirect_stdout=sys.stdout.isatty(), disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Speaking", total=len(lines))
        for done, (index, result) in enumerate(synthesizer.as_completed((text for _, text in lines), **settings), 1):
            number, path = lines[index][0], folder / f"{index + 1:0{digits}}.wav"
            if isinstance(result, NpuTtsError):
                failures[number] = result
                outcome = f"failed: {result}" + f" {path} is from an earlier run." * path.exists()
            else:
                result.save(path)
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
