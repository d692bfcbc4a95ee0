"""Reads a model's small files, and checks that its large files are complete. It does not import torch."""

import glob
import json
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packaging.version import Version

from npu_tts.errors import InputError
from npu_tts.platform import releases

# In the order in which transformers looks for them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# A LoRA adapter's weights, each with the file that holds its scale: as OpenBMB's trainer saves them, and as PEFT does.
ADAPTER_FILES = {
    **dict.fromkeys(("lora_weights.safetensors", "lora_weights.ckpt"), "lora_config.json"),
    **dict.fromkeys(("adapter_model.safetensors", "adapter_model.bin"), "adapter_config.json"),
}
_MAX_JSON_BYTES = 32 << 20
_PICKLES = (".bin", ".ckpt", ".pt", ".pth")


class MissingFile(InputError):
    """A file is missing. Resuming the download may bring it."""


def uses_modelscope() -> bool:
    return os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("1", "true")


def require(path: Path) -> Path:
    if not path.is_file():
        raise MissingFile(f"{path} is missing. Download the whole model folder.")
    with path.open("rb") as file:
        if file.read(23) == b"version https://git-lfs":
            raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return path


def first_of(folder: Path, names: Sequence[str]) -> Path:
    """The first of these files that exists. If none exists, the first name."""
    return next((folder / name for name in names if (folder / name).exists()), folder / names[0])


def adapter_in(folder: Path) -> Path | None:
    """The weights file of a LoRA adapter in this folder, if there is one."""
    return next((folder / name for name in ADAPTER_FILES if (folder / name).exists()), None)


def shards_of(path: Path) -> list[Path]:
    """The files that an index lists. For a file that is not an index, that file alone."""
    if not path.name.endswith(".index.json"):
        return [path]
    homes = read_json(path).get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise InputError(f"{path} has no weight_map, so it names no files.")
    for name, home in homes.items():
        if not isinstance(home, str) or home in ("", "..") or Path(home).name != home:
            raise InputError(f"{path} names no file beside it for the tensor {name}.")
    return [path.with_name(home) for home in sorted(set(homes.values()))]


def unpickles_safely(torch_version: str) -> bool:
    """Before torch 2.10, a crafted file can run code in spite of `weights_only` (CVE-2026-24747)."""
    return Version(torch_version).release >= (2, 10)


def refuse_unsafe_pickle(path: Path, torch_version: str | None) -> None:
    if torch_version and not unpickles_safely(torch_version):
        raise InputError(
            f"{path} is a pickle, which torch {torch_version} cannot read safely (CVE-2026-24747). Use torch 2.10 or "
            "later, or convert the file to safetensors on a machine that has it."
        )


def member_patterns(member: str) -> list[str]:
    """The files of one model among the many in a repository, as a hub's `allow_patterns`."""
    return [f"{glob.escape(member)}.*", f"*/{glob.escape(member)}.*"]


def member_in(folder: Path, member: str) -> Path | None:
    """The main file of that model. It has the shortest name: x.onnx is shorter than its companion x.onnx.json."""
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
    """Raise InputError if a file is missing or truncated. It reads headers only, so it cannot see changed bytes."""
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
    elif path.suffix in _PICKLES:
        refuse_unsafe_pickle(path, releases.installed("torch"))
        with path.open("rb") as file:
            if file.read(2) == b"PK" and not zipfile.is_zipfile(path):
                raise InputError(f"{path} is cut short: it lacks its table of contents. Download it again.")
