"""Reading reference clips and writing WAV files."""

import io
import os
import re
import wave
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile

from npu_tts.errors import InputError
from npu_tts.models.clips import MAX_SECONDS, MIN_SECONDS, Clip, checked
from npu_tts.platform.model_files import require
from npu_tts.platform.outputs import whole_file
from npu_tts.profiler import stage

MAX_CLIP_BYTES = 256 << 20
_MAX_CLIP_SAMPLES = 1 << 26  # of all channels, whatever the rate
# In libsndfile's log, for WAV, AIFF and AU: the size of the samples as stated, and as found.
_SIZES = re.compile(r"^ *(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)", re.M)
_UNKNOWN_SIZE = 0x7F000000  # a file that was written to a pipe states this much or more
_LEAST_SHARE = 0.95  # of the stated length: writers miscount a header or a last frame


def _is_cut(file: soundfile.SoundFile, data: bytes, frames_read: int) -> bool:
    """libsndfile reads what there is of a cut file, and the clip's transcript would then say more than it does."""
    if sizes := _SIZES.search(file.extra_info):
        stated, found = map(int, sizes.groups())
        return stated < _UNKNOWN_SIZE and found < _LEAST_SHARE * stated
    if file.format == "MP3":  # only these tags state a length; without one, it is guessed from the file's size
        return (b"Xing" in data[:4096] or b"Info" in data[:4096]) and frames_read < _LEAST_SHARE * file.frames
    if file.format == "OGG":  # each page states its own size: 27 bytes, a table of segments, and the segments
        page = data[data.rfind(b"OggS") :]
        return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    return frames_read < file.frames


def decode_clip(data: bytes, name: str) -> Clip:
    """A checked mono clip from any format that libsndfile reads. Errors call it `name`. Only a minute is decoded."""
    try:
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            most = min(int(MAX_SECONDS * file.samplerate), _MAX_CLIP_SAMPLES // file.channels)
            samples = file.read(min(file.frames, most + 1), dtype="float32")
            if len(samples) > most:
                seconds, limit = file.frames / file.samplerate, most / file.samplerate
                raise InputError(f"{name} lasts {seconds:.2f} s. Give {MIN_SECONDS} to {limit:.0f} s.")
            if _is_cut(file, data, len(samples)):
                raise InputError(f"{name} is cut short: it holds less audio than it states. Download it again.")
            return checked(Clip(samples, file.samplerate), name)
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"{name} cannot be read as WAV, FLAC, MP3 or Ogg audio ({error.error_string}). "
            "Convert it, or download it again if it is cut short."
        ) from None


@stage("reference encoding")
def read_clip(path: str | os.PathLike[str]) -> Clip:
    """The content decides the format, and the name has no say."""
    if not Path(path).is_file():
        raise InputError(f"The reference audio {path} is not a file.")
    if Path(path).stat().st_size > MAX_CLIP_BYTES:
        raise InputError(f"{path} is larger than {MAX_CLIP_BYTES >> 20} MiB. Cut it to a few sentences.")
    return decode_clip(require(Path(path)).read_bytes(), os.fspath(path))


def pcm16(audio: np.ndarray) -> bytes:
    return np.rint(audio * 32768).clip(-32768, 32767).astype("<i2").tobytes()


@contextmanager
def wav_writer(path: str | os.PathLike[str], sample_rate: int) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that appends samples to a 16-bit mono WAV. `path` appears only once the file is whole."""
    with whole_file(path) as raw, wave.open(raw, "wb") as file:  # unlike soundfile, it lets a full disk's error through
        file.setparams((1, 2, sample_rate, 0, "NONE", ""))
        yield stage("audio writing")(lambda audio: file.writeframesraw(pcm16(audio)))
