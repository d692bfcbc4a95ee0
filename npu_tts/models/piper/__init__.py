"""Piper's voices: VITS on espeak-ng's phonemes. It has no token loop, so it predicts a sentence's durations at once.

This file registers the port, so it imports no torch.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from npu_tts.config.ports import Port, Release
from npu_tts.errors import InputError
from npu_tts.models.piper.voice import FRAME_STEPS, read_voice, voices_at

_REPOSITORY = "rhasspy/piper-voices"
_STEP_SAMPLES = 256
# By quality: the parameters outside the vocoder, and in it. A test compares these with real voices.
_SIZES = {"x_low": (3_528_571, 1_490_944), "medium": (13_987_483, 1_662_976), "high": (13_987_483, 14_327_424)}


def _release(name: str, quality: str, sample_rate: int = 22050) -> Release:
    sizes = _SIZES.get(quality, _SIZES["medium"])  # low is medium at a lower sample rate
    return Release(f"{_REPOSITORY}:{name}", *sizes, 0, sample_rate / (FRAME_STEPS * _STEP_SAMPLES))


_RELEASES = tuple(
    _release(name, name.rpartition("-")[2])
    for name in ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")
)


def _finds(path: Path) -> Release | None:
    """A damaged voice is still recognised, so that `_check` and the loader can say what is wrong with it."""
    if not (files := voices_at(path)):
        return None
    with suppress(InputError):
        voice = read_voice(path)
        return _release(voice.file.stem, voice.quality, voice.sample_rate)
    return replace(_RELEASES[0], hub_id=f"{_REPOSITORY}:{files[0].stem}")


def _check(path: Path) -> None:
    from npu_tts.models.piper.onnx_file import read_onnx

    read_onnx(read_voice(path))


PORT = Port(
    name="piper",
    title="Piper",
    family="npu_tts.models.piper.family:FAMILY",
    releases=_RELEASES,
    finds=_finds,
    check=_check,
    options={},
)
