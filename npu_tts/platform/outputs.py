"""How every command writes a file: whole or not at all, and never over a file that would be missed."""

import hashlib
import json
import os
import secrets
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from npu_tts.errors import InputError

FORCE_HELP = "Replace files that this request did not write. An input is never replaced."
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg")
STAMP_START = "npu-tts:1:"  # with the version of what goes into a stamp
_END_BYTES = 1 << 16  # a stamp is this near to one end of its file


def stamp(*request: object) -> str:
    """A digest to store in a file, by which the same request knows the file again. It fits an MP3's comment."""
    return STAMP_START + hashlib.sha256(json.dumps(request, sort_keys=True, default=str).encode()).hexdigest()[:16]


def holds(mark: str, path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(0, path.stat().st_size - _END_BYTES))
        return mark.encode() in start + file.read()


def _is_part_of(path: Path, source: str | os.PathLike[str]) -> bool:
    """A folder, such as a model's, is read for all that it holds but audio. Its files may be links to elsewhere."""
    if not os.path.isdir(source):  # noqa: PTH112  # Path's raises on a word that is too long to be a name
        return os.path.exists(source) and path.samefile(source)  # noqa: PTH110
    linked = (file for file in Path(source).glob("*") if file.is_symlink() and file.exists())
    folders = (*path.parent.resolve().parents, path.parent.resolve(), *path.resolve().parents)
    within = Path(source).resolve() in folders or any(map(path.samefile, linked))
    return within and path.suffix.lower() not in AUDIO_SUFFIXES


def guard(
    path: Path, ours: Callable[[Path], bool], force: bool, inputs: Iterable[str | os.PathLike[str] | None] = ()
) -> bool:
    """Refuse an output that would replace an input, or without `force` any file but `ours`. Says if `path` is ours.

    `inputs` are the files and folders that the command reads. Words that name neither are passed over.
    """
    if not path.is_file() or not path.stat().st_size:
        return False
    if os.access(path, os.R_OK) and ours(path):
        return True
    if source := next((source for source in inputs if source and _is_part_of(path, source)), None):
        raise InputError(f"That would overwrite {path}, but an input ({source}) is never overwritten. Name a new file.")
    if not force:
        raise InputError(f"{path} exists, and is not what this request wrote. Name a new file, or give --force.")
    return False


def require_empty(folder: Path) -> None:
    """For a command that fills a folder of its own."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Name a new one: nothing is overwritten.")


@contextmanager
def _removed_at_the_end(partial: Path) -> Iterator[None]:
    """Also if a signal ends the process, which would run no `finally`. A program's own handlers stay in place."""

    def remove_and_end(number: int, _: object) -> None:
        partial.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
        raise SystemExit(128 + number)  # a container's first process outlives the signal

    endings = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    taken = [number for number in endings if signal.getsignal(number) is signal.SIG_DFL]
    try:
        for number in taken:
            signal.signal(number, remove_and_end)
        yield
    finally:
        partial.unlink(missing_ok=True)
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def whole_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """What is written takes the place of `path` at the end. After an error, `path` is as it was."""
    path = Path(path).resolve()
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file, so a new file cannot take its place.")
    partial = path.with_name(f".{secrets.token_hex(6)}.partial")
    with _removed_at_the_end(partial):
        with partial.open("wb") as file:
            yield file
        partial.replace(path)


def write_text(path: Path, text: str) -> None:
    """In UTF-8, and whole unless `path` is a pipe or a terminal."""
    with path.open("wb") if path.exists() and not path.is_file() else whole_file(path) as file:
        file.write(text.encode())
