"""Reading reference clips and writing WAV files."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile

from npu_tts.errors import InputError
from npu_tts.models import Clip
from npu_tts.profiler import stage

_MAX_CLIP_SAMPLES = 1 << 26  # stops a huge file from being decoded at all; each model has a tighter limit in seconds


@stage("reference encoding")
def read_clip(path: str | os.PathLike[str]) -> Clip:
    """Any format that libsndfile reads: WAV, FLAC, MP3, Ogg and more."""
    if not Path(path).is_file():
        raise InputError(f"The reference audio {path} is not a file.")
    try:
        with soundfile.SoundFile(path) as file:
            if file.frames * file.channels > _MAX_CLIP_SAMPLES:
                raise InputError(f"{path} lasts {file.frames / file.samplerate:.0f} s. Cut it to a few sentences.")
            return Clip(file.read(dtype="float32"), file.samplerate)
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path} cannot be read as WAV, FLAC, MP3 or Ogg audio: {error.error_string}") from None


def pcm16(audio: np.ndarray) -> bytes:
    return np.rint(audio * 32768).clip(-32768, 32767).astype("<i2").tobytes()


@contextmanager
def wav_writer(path: str | os.PathLike[str], sample_rate: int) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that appends samples to a 16-bit mono WAV. `path` appears only once the file is whole."""
    path = Path(path).resolve()
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file, so a WAV cannot take its place.")
    partial = path.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        with partial.open("wb") as raw, soundfile.SoundFile(raw, "w", sample_rate, 1, "PCM_16", format="WAV") as file:
            yield stage("audio writing")(lambda audio: file.buffer_write(pcm16(audio), "int16"))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
