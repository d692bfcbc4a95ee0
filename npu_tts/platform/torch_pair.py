"""Checks that torch and torch-npu can be loaded together. It only reads files, because a wrong pair crashes in C++."""

import importlib.machinery
import importlib.util
import mmap
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

_ACCELERATORS = {"cuda": "CUDA", "hip": "ROCm", "xpu": "XPU"}  # as torch/version.py names them
_PYBIND = b"__pybind11_internals_v"
# A torch-npu that calls this registers the same allocator options as a CUDA build does, and torch aborts.
_ALLOCATOR_HOOK = b"registerDeviceConfigParserHook"


class Fault(NamedTuple):
    message: str
    fix: str
    fatal: bool = True


def folder_of(package: str) -> Path | None:
    """The folder of a package, even if the package is hidden from `import`."""
    spec = importlib.util.find_spec(package) or importlib.machinery.PathFinder.find_spec(package)
    return Path(spec.origin).parent if spec and spec.origin else None


def _stated(package: Path | None) -> dict[str, str]:
    """The strings in its version.py. PyPI's CUDA build of torch has no `+cu` in its metadata, but says so there."""
    file = package and package / "version.py"
    text = file.read_text(errors="replace") if file and file.is_file() else ""
    return dict(re.findall(r"^(\w+)(?::[^=\n]*)? ?= ?['\"]([^'\"\n]+)", text, re.MULTILINE))


def version_of(package: Path | None) -> str | None:
    return _stated(package).get("__version__")


def _after(mark: bytes, package: Path | None, library: str) -> bytes | None:
    """The bytes that follow `mark` in a library. They are empty if it lacks `mark`, and None if it cannot be read."""
    if package:
        with (
            suppress(OSError, ValueError),
            (package / "lib" / library).open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            at = content.find(mark)
            return b"" if at < 0 else content[at + len(mark) : at + len(mark) + 8]
    return None


def _pybind_abi(package: Path | None, library: str) -> str:
    return (_after(_PYBIND, package, library) or b"").partition(b"_")[0].decode(errors="replace")


def fault(torch: str, npu: str, torch_folder: Path | None, npu_folder: Path | None) -> Fault | None:
    """Say why this torch and this torch-npu cannot be loaded together, or return None if they can."""
    fix = f"Install torch=={Version(npu).base_version}+cpu from PyTorch's index of CPU wheels."
    if Version(npu).release[:2] != Version(torch).release[:2]:
        return Fault(f"torch-npu {npu} does not go with torch {torch}.", f"{fix} Or install the matching torch-npu.")
    abi, needed = _pybind_abi(torch_folder, "libtorch_python.so"), _pybind_abi(npu_folder, "libtorch_npu.so")
    if abi and needed and abi != needed:  # as in conda-forge's torch 2.14.1
        return Fault(f"This torch {torch} has pybind11's ABI {abi}, and torch-npu {npu} needs ABI {needed}.", fix)
    stated = _stated(torch_folder) | ({"cuda": torch} if "+cu" in torch else {})
    if kind := next((kind for key, kind in _ACCELERATORS.items() if key in stated), None):
        aborts = _after(_ALLOCATOR_HOOK, npu_folder, "libtorch_npu.so") != b""
        outcome = "cannot be loaded with" if aborts else "accepts only while no GPU is visible"
        return Fault(f"torch {torch} is a {kind} build, which torch-npu {npu} {outcome}.", fix, aborts)
    return None
