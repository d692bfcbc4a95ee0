"""Finds a voice's two files, NAME.onnx and NAME.onnx.json, and reads the second. Needs no torch."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from npu_tts.errors import InputError
from npu_tts.platform.model_files import MissingFile, read_json

# VITS's steps are 256 samples. Eight make a frame about as long as the other models', so limits in frames carry over.
FRAME_STEPS = 8
_MARKS = "^_$"  # before a sentence, between its phonemes, and after it
_Id = Annotated[int, Meta(ge=0)]


class Scales(Struct):
    noise_scale: float = 0.667
    noise_w: float = 0.8
    length_scale: float = 1.0


class _Audio(Struct):
    sample_rate: Annotated[int, Meta(ge=1000, le=192_000)]
    quality: str | None = None


class _Espeak(Struct):
    voice: str


class Settings(Struct):
    """The keys that npu-tts reads. piper-tts's phonemizer reads some more."""

    audio: _Audio
    espeak: _Espeak
    phoneme_id_map: dict[str, Annotated[list[_Id], Meta(min_length=1, max_length=16)]]
    num_symbols: int
    num_speakers: int
    speaker_id_map: dict[str, _Id] = {}
    default_speaker_id: _Id = 0
    inference: Scales = field(default_factory=Scales)
    dataset: str | None = None
    language: dict[str, Any] | None = None


@dataclass(frozen=True)
class Voice:
    file: Path
    settings: Settings
    json: dict[str, Any]

    @property
    def sample_rate(self) -> int:
        return self.settings.audio.sample_rate

    @property
    def quality(self) -> str:
        return self.settings.audio.quality or "medium"


def require_extra() -> None:
    if missing := [name for name in ("onnx", "piper") if importlib.util.find_spec(name) is None]:
        raise InputError(
            f"Piper voices need the `piper` extra, and {missing[0]} is not installed. It is optional because "
            'piper-tts and espeak-ng are under the GPL. Install it with: pip install "npu-tts[piper]"'
        )


def voices_at(path: Path) -> list[Path]:
    """The .onnx files that `path` may stand for. Those beside a config.json are parts of some other model."""
    if not path.is_dir():
        return [path] if path.suffix == ".onnx" else []
    described = [file.with_suffix("") for file in path.glob("*.onnx.json")]
    bare = [] if (path / "config.json").exists() else list(path.glob("*.onnx"))
    return sorted(file for file in described or bare if not file.name.startswith("."))


def read_voice(path: Path) -> Voice:
    file, *others = voices_at(path)
    if others:
        names = ", ".join(each.name for each in (file, *others[:4])) + ", ..." * (len(others) > 4)
        raise InputError(f"{path} holds {1 + len(others)} voices ({names}). Give the .onnx file of one.")
    described = file.with_name(f"{file.name}.json")
    if not described.is_file():
        raise MissingFile(
            f"{described} is missing. A Piper voice is two files, so download that one too. "
            "npu-tts takes no other kind of ONNX model."
        )
    content = read_json(described)
    try:
        settings = msgspec.convert(content, Settings)
    except msgspec.ValidationError as error:
        raise InputError(f"{described} does not describe a Piper voice: {error}.") from None
    if lacking := [mark for mark in _MARKS if mark not in settings.phoneme_id_map]:
        raise InputError(f"{described} does not describe a Piper voice: its phoneme_id_map lacks {lacking[0]!r}.")
    if max([settings.default_speaker_id, *settings.speaker_id_map.values()]) >= max(1, settings.num_speakers):
        raise InputError(f"{described} has a speaker's id that its num_speakers, {settings.num_speakers}, rules out.")
    return Voice(file, settings, content)
