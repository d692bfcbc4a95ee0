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
from npu_tts.models.output import G711, RAW, check_format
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
_LIBSNDFILE = {  # its names for the container and the samples
    **{name: (name.upper(), None) for name in ("wav", "flac", "mp3", "ogg")},
    "opus": ("OGG", "OPUS"),
    "pcm": ("RAW", "PCM_16"),
    "mulaw": ("RAW", "ULAW"),
    "alaw": ("RAW", "ALAW"),
}
_SUFFIXES = {"pcm": ("pcm",), "mulaw": ("mulaw", "ulaw"), "alaw": ("alaw",), "opus": ("opus", "ogg")}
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


def format_of(path: str | os.PathLike[str], format: str | None = None) -> tuple[str, str | None]:
    """libsndfile's names for `format`, or else for the suffix. A name that says nothing about audio gets WAV."""
    check_format(format)
    suffix = Path(path).suffix.lower()[1:]
    names_audio = f".{suffix}" in AUDIO_SUFFIXES or suffix in _OTHER_AUDIO
    names_audio = names_audio or suffix.upper() in soundfile.available_formats()
    if format is None and names_audio and f".{suffix}" not in AUDIO_SUFFIXES:
        asked = next((f" Or give the format {name}." for name, own in _SUFFIXES.items() if suffix in own), "")
        raise InputError(
            f"npu-tts does not write .{suffix}. Name a file that ends in {', '.join(AUDIO_SUFFIXES)}.{asked}"
        )
    if format is None:
        return _LIBSNDFILE[suffix if names_audio else "wav"]
    if format in RAW and suffix == "wav":
        return "WAV", _LIBSNDFILE[format][1]
    if names_audio and suffix not in (*_SUFFIXES.get(format, (format,)), *["raw"] * (format in RAW)):
        raise InputError(f"The format is {format}, and the name {path} says another. Name a .{format} file.")
    return _LIBSNDFILE[format]


def _comment(request: str, file: soundfile.SoundFile, samples: np.ndarray) -> str:
    """The digest covers the audio too, since an editor keeps the comment. A lossy format keeps only the length."""
    return stamp(request, hashlib.sha256(samples.data).hexdigest() if file.subtype == "PCM_16" else len(samples))


def _encoded(audio: np.ndarray, sample_rate: int, container: str, subtype: str | None, request: str = "") -> bytes:
    samples = np.frombuffer(pcm16(audio), "<i2").astype(np.int16)
    try:
        with soundfile.SoundFile(data := io.BytesIO(), "w", sample_rate, 1, subtype, format=container) as file:
            if request and container not in ("WAV", "RAW"):
                file.comment = _comment(request, file, samples)
            for start in range(0, len(samples), _BLOCK):
                file.write(samples[start : start + _BLOCK])
            if request and container == "WAV":  # after the samples, so that they start at byte 44 as usual
                file.comment = _comment(request, file, samples)
    except (soundfile.LibsndfileError, ValueError) as error:
        raise InputError(f"{container} at {sample_rate} Hz cannot be written ({error}). Name a .wav file.") from None
    return data.getvalue()


@stage("audio writing")
def encode(audio: np.ndarray, sample_rate: int, format: str) -> bytes:
    """A whole file in a container's format. In a raw format, the bytes of two chunks can be joined."""
    check_format(format, sample_rate if format in G711 else None)
    return pcm16(audio) if format == "pcm" else _encoded(audio, sample_rate, *_LIBSNDFILE[format])


@stage("audio writing")
def write_audio(
    path: str | os.PathLike[str], audio: np.ndarray, sample_rate: int, request: str = "", format: str | None = None
) -> None:
    """Mono, whole or not at all. With `request`, a comment lets `was_written_for` recognise it, unless it is raw."""
    data = _encoded(audio, sample_rate, *format_of(path, format), request)  # soundfile would hide a full disk's error
    with whole_file(path) as file:
        file.write(data)


def was_written_for(request: str, path: Path) -> bool:
    """Whether `write_audio` wrote this file for `request`, and nobody has changed it since."""
    if not holds(STAMP_START, path):  # a decoder would print errors for a file that is not audio
        return False
    try:
        with soundfile.SoundFile(io.BytesIO(path.read_bytes())) as file:
            return bool(file.comment == _comment(request, file, file.read(dtype="int16")))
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
