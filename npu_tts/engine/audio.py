"""Reading reference clips and writing WAV files."""

import os
import re
import wave
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile

from npu_tts.errors import InputError
from npu_tts.models import Clip
from npu_tts.models.whole_file import whole_file
from npu_tts.platform.model_files import require
from npu_tts.profiler import stage

_MAX_CLIP_SAMPLES = 1 << 26  # stops a huge file from being decoded at all; each model has a tighter limit in seconds
_WAV_SIZES = re.compile(r"^data : (\d+) \(should be (\d+)\)", re.M)  # in libsndfile's log: as stated, and as found
_UNKNOWN_SIZE = 0x7FFF0000  # a WAV that was written to a pipe states this much or more
_LEAST_SHARE = 0.95  # of the stated length: writers miscount a header or a last frame


def _is_cut(file: soundfile.SoundFile, start: bytes, frames_read: int) -> bool:
    """libsndfile reads what there is of a cut file, and the clip's transcript would then say more than it does."""
    if sizes := _WAV_SIZES.search(file.extra_info):
        stated, found = map(int, sizes.groups())
        return stated < _UNKNOWN_SIZE and found < _LEAST_SHARE * stated
    if file.format == "MP3":  # only these tags state a length; without one, it is guessed from the file's size
        return (b"Xing" in start or b"Info" in start) and frames_read < _LEAST_SHARE * file.frames
    return frames_read < file.frames


@stage("reference encoding")
def read_clip(path: str | os.PathLike[str]) -> Clip:
    """Any format that libsndfile reads: WAV, FLAC, MP3, Ogg and more."""
    if not Path(path).is_file():
        raise InputError(f"The reference audio {path} is not a file.")
    try:  # by descriptor, so that the content decides the format and the name has no say
        with require(Path(path)).open("rb") as raw, soundfile.SoundFile(raw.fileno(), closefd=False) as file:
            if file.frames * file.channels > _MAX_CLIP_SAMPLES:
                raise InputError(f"{path} lasts {file.frames / file.samplerate:.0f} s. Cut it to a few sentences.")
            clip = Clip(file.read(dtype="float32"), file.samplerate)
            if _is_cut(file, os.pread(raw.fileno(), 4096, 0), len(clip.samples)):
                raise InputError(f"{path} is cut short: it holds less audio than it states. Download it again.")
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"{path} cannot be read as WAV, FLAC, MP3 or Ogg audio ({error.error_string}). "
            "Convert it, or download it again if it is cut short."
        ) from None
    if clip.samples.size and not clip.samples.any():
        raise InputError(f"{path} holds only silence, so there is no voice to clone.")
    return clip


def pcm16(audio: np.ndarray) -> bytes:
    return np.rint(audio * 32768).clip(-32768, 32767).astype("<i2").tobytes()


@contextmanager
def wav_writer(path: str | os.PathLike[str], sample_rate: int) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that appends samples to a 16-bit mono WAV. `path` appears only once the file is whole."""
    with whole_file(path) as raw, wave.open(raw, "wb") as file:  # unlike soundfile, it lets a full disk's error through
        file.setparams((1, 2, sample_rate, 0, "NONE", ""))
        yield stage("audio writing")(lambda audio: file.writeframesraw(pcm16(audio)))
