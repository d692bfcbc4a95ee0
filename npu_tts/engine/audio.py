"""Reading reference clips and writing audio files."""

import hashlib
import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile

from npu_tts.errors import InputError
from npu_tts.models.clips import MAX_SECONDS, MIN_SECONDS, Clip, checked
from npu_tts.platform.model_files import require
from npu_tts.platform.outputs import AUDIO_SUFFIXES, STAMP_START, holds, stamp, whole_file
from npu_tts.tracing import stage

MAX_CLIP_BYTES = 256 << 20
_MAX_CLIP_SAMPLES = 1 << 26  # of all channels, whatever the rate
# In libsndfile's log, for WAV, AIFF and AU: the size of the samples as stated, and as found.
_SIZES = re.compile(r"^ *(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)", re.M)
_UNKNOWN_SIZE = 0x7F000000  # a file that was written to a pipe states this much or more
_LEAST_SHARE = 0.95  # of the stated length: writers miscount a header or a last frame
_OTHER_AUDIO = (  # besides the names of libsndfile's formats
    *("aac", "ac3", "aif", "aifc", "alac", "alaw", "amr", "ape", "g722", "gsm", "m4a", "m4b", "mka", "mp2", "mp4"),
    *("mpga", "mulaw", "oga", "opus", "pcm", "silk", "snd", "sph", "spx", "ulaw", "weba", "webm", "wma", "wv"),
)
_BLOCK = 1 << 16  # the Vorbis encoder overflows its stack on a long write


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
    """The format is read from the content, not from the name."""
    if not Path(path).is_file():
        raise InputError(f"The reference audio {path} is not a file.")
    if Path(path).stat().st_size > MAX_CLIP_BYTES:
        raise InputError(f"{path} is larger than {MAX_CLIP_BYTES >> 20} MiB. Cut it to a few sentences.")
    return decode_clip(require(Path(path)).read_bytes(), os.fspath(path))


def pcm16(audio: np.ndarray) -> bytes:
    return np.rint(audio * 32768).clip(-32768, 32767).astype("<i2").tobytes()


def format_of(path: str | os.PathLike[str]) -> str:
    """libsndfile's name for what the suffix asks for. A name that says nothing about audio gets WAV."""
    suffix = Path(path).suffix.lower()
    if suffix in AUDIO_SUFFIXES:
        return suffix[1:].upper()
    if suffix[1:] in _OTHER_AUDIO or suffix[1:].upper() in soundfile.available_formats():
        raise InputError(f"npu-tts does not write {suffix}. Name a file that ends in {', '.join(AUDIO_SUFFIXES)}.")
    return "WAV"


def _comment(request: str, file_format: str, samples: np.ndarray) -> str:
    """The digest covers the audio too, since an editor keeps the comment. A lossy format keeps only the length."""
    return stamp(request, hashlib.sha256(samples.data).hexdigest() if file_format in ("WAV", "FLAC") else len(samples))


@stage("audio writing")
def write_audio(path: str | os.PathLike[str], audio: np.ndarray, sample_rate: int, request: str = "") -> None:
    """16-bit mono, whole or not at all. With `request`, a comment lets `was_written_for` recognise it."""
    file_format, samples = format_of(path), np.frombuffer(pcm16(audio), "<i2").astype(np.int16)
    try:  # in memory, because soundfile would hide a full disk's error
        with soundfile.SoundFile(data := io.BytesIO(), "w", sample_rate, 1, format=file_format) as file:
            if request and file_format != "WAV":
                file.comment = _comment(request, file_format, samples)
            for start in range(0, len(samples), _BLOCK):
                file.write(samples[start : start + _BLOCK])
            if request and file_format == "WAV":  # after the samples, so that they start at byte 44 as usual
                file.comment = _comment(request, file_format, samples)
    except (soundfile.LibsndfileError, ValueError) as error:
        raise InputError(f"{file_format} at {sample_rate} Hz cannot be written ({error}). Name a .wav file.") from None
    with whole_file(path) as raw:
        raw.write(data.getbuffer())


def was_written_for(request: str, path: Path) -> bool:
    """Whether `write_audio` wrote this file for `request`, and nobody has changed it since."""
    if not holds(STAMP_START, path):  # a decoder would print errors for a file that is not audio
        return False
    try:
        with soundfile.SoundFile(io.BytesIO(path.read_bytes())) as file:
            return bool(file.comment == _comment(request, file.format, file.read(dtype="int16")))
    except soundfile.LibsndfileError:
        return False


@contextmanager
def wav_writer(
    path: str | os.PathLike[str], sample_rate: int, request: str = ""
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields a function that takes chunks of audio. At the end, `write_audio` writes them all."""
    chunks = [np.zeros(0, np.float32)]
    yield chunks.append
    write_audio(path, np.concatenate(chunks), sample_rate, request)
