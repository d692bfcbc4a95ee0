"""Reading a model's small files, and telling whether its large ones are whole. Needs no torch."""

import glob
import json
import zipfile
from pathlib import Path
from typing import Any

from npu_tts.errors import InputError

_MAX_JSON_BYTES = 32 << 20


def require(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"{path} is missing. Download the whole model folder.")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return path


def member_patterns(member: str) -> list[str]:
    """The files of one model among the many in a repository, as a hub's `allow_patterns`."""
    return [f"{glob.escape(member)}.*", f"*/{glob.escape(member)}.*"]


def member_in(folder: Path, member: str) -> Path | None:
    """That model's own file. The names of those that go with it are longer, as x.onnx.json is than x.onnx."""
    files = (path for path in folder.rglob(member_patterns(member)[0]) if path.suffix != ".json")
    return min(files, key=lambda path: (len(path.name), path), default=None)


def read_json(path: Path) -> dict[str, Any]:
    if require(path).stat().st_size > _MAX_JSON_BYTES:
        raise InputError(f"{path} is larger than {_MAX_JSON_BYTES >> 20} MiB, the limit for a model's JSON file.")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return content


def check_whole(path: Path) -> None:
    """Raises InputError if a file is missing or cut. It reads headers only, so it cannot see changed bytes."""
    from safetensors import SafetensorError, safe_open

    if not require(path).stat().st_size:
        raise InputError(f"{path} is empty. Download it again.")
    if path.suffix == ".json":
        read_json(path)
    elif path.suffix == ".safetensors":
        try:
            safe_open(path, "numpy")
        except SafetensorError as error:
            raise InputError(f"{path} is cut short or damaged ({error}). Download it again.") from None
    elif path.suffix in (".bin", ".pth"):
        with path.open("rb") as file:
            if file.read(2) == b"PK" and not zipfile.is_zipfile(path):
                raise InputError(f"{path} is cut short: it lacks its table of contents. Download it again.")
