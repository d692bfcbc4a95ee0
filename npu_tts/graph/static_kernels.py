"""CANN's static kernels, which are compiled for fixed shapes, and its super kernels, which join several of them.

torch-npu offers both only through torch.compile. These are the steps that it takes (npugraph_ex, static_kernel.py).
"""

import importlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from npu_tts.platform import child
from npu_tts.platform.chips import family_of

_COMPILER = "op_compiler"
_SCOPE = "npu_tts"


def _npu() -> Any:
    return torch.get_device_module("npu")


def obstacle(device: torch.device) -> str | None:
    """Why static kernels cannot be used here, or None."""
    if device.type != "npu" or not family_of(_npu().get_device_name(device)).static_kernels:
        return "this chip has none"
    # An older CANN installs them for every program on the host.
    if not hasattr(_npu(), "_aclnn_reselect_static_kernel_with_path") or not _npu().utils._is_gte_cann_version("9.1.0"):
        return "they need CANN 9.1, and a torch-npu that can keep them to one process"
    return None if shutil.which(_COMPILER) else f"CANN's {_COMPILER} is not on PATH"


def has_super_kernels() -> bool:
    return hasattr(_npu().NPUGraph, "super_kernel_optimize")


def _run(*command: str | Path) -> None:
    status, output = child.run(command)
    if status:
        raise RuntimeError(f"{Path(command[0]).name} ended with status {status}: {output.strip()[-300:]}")


def compile_into(folder: Path, run: Callable[[], object], for_super_kernels: bool) -> None:
    """Compiles a kernel for each operator and shape that `run` launches, and installs them all in `folder`."""
    bindings = importlib.import_module("torch_npu")._C
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory(prefix="npu-tts-", dir=folder) as scratch:
        bindings._aclop_start_dump(scratch)
        try:
            run()
            _npu().synchronize()
        finally:
            bindings._aclop_stop_dump()
        dumps = [*Path(scratch).glob("*_opcompile"), *Path(scratch).glob("*_debug")]
        if not dumps:
            raise RuntimeError("CANN listed no operator to compile")
        options = "-v", _npu().get_device_name(), "-j", str(len(os.sched_getaffinity(0))), "-o", scratch, "-f", "true"
        _run(_COMPILER, "-p", dumps[0], *options, *["--enable_super_kernel"] * for_super_kernels)
        if not (packages := sorted(Path(scratch).glob("*.run"))):
            raise RuntimeError(f"{_COMPILER} made no package")
        for package in packages:
            _run(package, f"--install-path={folder}", "-q")


def select(folder: str | Path) -> None:
    """From now on, CANN takes a kernel from `folder` for each call that has one there."""
    _npu()._aclnn_reselect_static_kernel_with_path(str(folder))


@contextmanager
def super_kernel_scope() -> Iterator[None]:
    """Use it within a capture, and call the graph's `super_kernel_optimize` after that."""
    _npu().super_kernel_scope_begin(_SCOPE)
    yield
    _npu().super_kernel_scope_end(_SCOPE)
