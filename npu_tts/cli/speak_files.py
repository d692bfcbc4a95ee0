"""The files of `npu-tts speak`: which it may write, and which an earlier run of the same job has finished."""

import hashlib
import logging
import os
import re
from pathlib import Path
from typing import Any

from npu_tts.engine.audio import MAX_CLIP_BYTES, format_of, was_written_for
from npu_tts.errors import InputError
from npu_tts.options import OPTIONS, Options
from npu_tts.platform import outputs

logger = logging.getLogger(__name__)

_WEIGHTS = (".safetensors", ".bin", ".pth", ".pt", ".ckpt", ".onnx")
_NUMBERED = re.compile(r"\d{4,}\.wav")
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


class Files:
    """Each file is stamped with its request: the text, and all else that is meant to change the audio."""

    def __init__(
        self, model: str, options: Options, settings: dict[str, Any], input_file: Path | None, force: bool
    ) -> None:
        clip = settings.get("ref_audio")
        readable = clip and clip.is_file() and clip.stat().st_size <= MAX_CLIP_BYTES  # any other is refused later
        voice = {"ref_audio": hashlib.sha256(clip.read_bytes()).hexdigest()} if clip and readable else {}
        chosen = {name: getattr(options, name) for name, option in OPTIONS.items() if option.changes_audio}
        self._job = outputs.stamp(_identity(model), _identity(options.lora), settings | voice, chosen)
        self._inputs, self._force = (clip, input_file, model, f"{model}.json", options.lora), force

    def request(self, text: str) -> str:
        return outputs.stamp(self._job, text)

    def is_done(self, path: Path, text: str) -> bool:
        """Whether `path` holds this text already. Otherwise it is refused, unless it may be written."""
        if path.exists() and not path.is_file():
            raise InputError(f"-o needs a file here, and {path} is not one.")
        return outputs.guard(path, lambda old: was_written_for(self.request(text), old), self._force, self._inputs)

    def check_one(self, path: Path, text: str) -> None:
        """Refuse now what would otherwise fail after the synthesis."""
        self.is_done(path, text)
        format_of(path)
        _check_writable(path.parent)

    def numbered(self, folder: Path, count: int) -> list[Path]:
        """The n-th text belongs in n.wav. Other numbered files could be mistaken for a part of this job."""
        if folder.exists() and not folder.is_dir():
            raise InputError(f"-o needs a folder here, and {folder} is not one.")
        _check_writable(folder)
        paths = [folder / f"{number:0{max(4, len(str(count)))}}.wav" for number in range(1, count + 1)]
        others = {path for path in folder.glob("*.wav") if _NUMBERED.fullmatch(path.name)}.difference(paths)
        if others and not self._force:
            raise InputError(f"{min(others)} is from other work. Name a new folder, or give --force to write there.")
        if others:
            logger.warning("%d numbered files of other work stay, from %s on.", len(others), min(others))
        return paths


def _check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{folder} cannot be written: {nearest} is not a folder that this user may write to.")
