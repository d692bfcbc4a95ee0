"""The files of `npu-tts speak`: which it may write, and which an earlier run of the same job has finished."""

import hashlib
import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from npu_tts.engine import Segment, subtitles
from npu_tts.engine.audio import MAX_CLIP_BYTES, format_of, was_written_for, write_audio
from npu_tts.engine.dictionary import Dictionary, open_dictionary
from npu_tts.errors import InputError
from npu_tts.options import OPTIONS, Options
from npu_tts.platform import outputs

_WEIGHTS = (".safetensors", ".bin", ".pth", ".pt", ".ckpt", ".onnx")
_SAMPLED_BYTES, _PLACES = 1 << 16, 16


def _fingerprint(file: Path) -> str:
    """Hashes only samples of the content, since weights are too large to read twice."""
    size = file.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with file.open("rb") as content:
        for start in range(0, size, max(_SAMPLED_BYTES, size // _PLACES)):
            content.seek(start)
            digest.update(content.read(_SAMPLED_BYTES))
    return digest.hexdigest()


def _identity(name: str | None) -> object:
    """A hub id is known by itself. A local model or adapter may have been trained further under the same name."""
    if name is None or not os.path.exists(name):  # noqa: PTH110  # Path's raises on a name that is too long
        return name
    path = Path(name).resolve()
    files = [path] if path.is_file() else sorted((*path.glob("*"), *path.glob("*/*")))
    return path, [_fingerprint(file) for file in files if file.suffix in _WEIGHTS and file.is_file()]


@lru_cache(maxsize=256)
def _clip_digest(clip: Path, *version: int) -> str:
    return hashlib.sha256(clip.read_bytes()).hexdigest()


@lru_cache(maxsize=8)
def _dictionary_digest(dictionary: Dictionary) -> str:
    return outputs.stamp(dict(dictionary.words))


def _by_content(settings: dict[str, Any]) -> dict[str, Any]:
    """A clip and a dictionary count by what they hold, and not by their names."""
    contents, clip = {}, settings.get("ref_audio")
    if clip and clip.is_file() and (found := clip.stat()).st_size <= MAX_CLIP_BYTES:  # any other is refused later
        contents["ref_audio"] = _clip_digest(clip, found.st_ino, found.st_ctime_ns)
    if "dictionary" in settings:
        contents["dictionary"] = _dictionary_digest(open_dictionary(settings["dictionary"]))
    return settings | contents


class Task(NamedTuple):
    """One text, and where its speech goes."""

    text: str
    settings: dict[str, Any]
    audio: Path | None  # None for stdout
    subtitles: Path | None


class Files:
    """Each file is stamped with its request: the text, and all else that is meant to change the audio."""

    def __init__(self, model: str, options: Options, input_file: Path | None, force: bool) -> None:
        self._model = _identity(model), _identity(options.lora)
        self._chosen = {name: getattr(options, name) for name, option in OPTIONS.items() if option.changes_audio}
        self._inputs, self.force = (input_file, model, f"{model}.json", options.lora), force

    def _request(self, task: Task) -> str:
        return outputs.stamp(outputs.stamp(*self._model, _by_content(task.settings), self._chosen), task.text)

    def is_done(self, task: Task) -> bool:
        """Whether its files hold this speech already. Otherwise each is refused, unless it may be written."""
        named = (task.settings.get(name) for name in ("ref_audio", "dictionary"))
        inputs, done = [*self._inputs, *(each for each in named if isinstance(each, Path))], True
        for path, is_ours in (
            (task.audio, lambda old: was_written_for(self._request(task), old)),
            (task.subtitles, lambda old: subtitles.are_of(task.text, old)),
        ):
            if path and path.exists() and not path.is_file():
                raise InputError(
                    f"{'-o' if path is task.audio else '--subtitles'} needs a file here, and {path} is not one."
                )
            done = (not path or outputs.guard(path, is_ours, self.force, inputs)) and done
        return done

    def check(self, task: Task) -> None:
        """Refuse now what would otherwise fail after the synthesis."""
        if task.subtitles:
            subtitles.kind_of(task.subtitles)
            check_writable(task.subtitles.parent)
        if task.audio and task.subtitles and task.audio.resolve() == task.subtitles.resolve():
            raise InputError("-o and --subtitles name the same file.")
        self.is_done(task)
        if task.audio:
            format_of(task.audio, task.settings.get("format"))
            check_writable(task.audio.parent)

    def write(self, task: Task, audio: np.ndarray, sample_rate: int, segments: Sequence[Segment]) -> None:
        """Old subtitles go first and new ones come last, so a kill never leaves a pair that does not match."""
        self.is_done(task)  # another program may have taken a name meanwhile
        for path in filter(None, (task.audio, task.subtitles)):
            path.parent.mkdir(parents=True, exist_ok=True)
        if task.subtitles and task.subtitles.exists():
            outputs.write_text(task.subtitles, "")
        if task.audio:
            write_audio(task.audio, audio, sample_rate, self._request(task), task.settings.get("format"))
        if task.subtitles:
            outputs.write_text(task.subtitles, subtitles.render(segments, subtitles.kind_of(task.subtitles)))


def check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{folder} cannot be written: {nearest} is not a folder that this user may write to.")
