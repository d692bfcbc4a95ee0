"""What this machine has, found without importing torch."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

DRY_RUN_VARIABLE = "NPU_TTS_DRY_RUN"  # set by `npu-tts dry-run` to the folder of its run
_DEVICE_FOLDER = Path("/dev")


def in_dry_run() -> bool:
    return DRY_RUN_VARIABLE in os.environ


def has_card() -> bool:
    """Whether an Ascend driver is at work here, even if its cards are busy or hidden from this process."""
    if any(_DEVICE_FOLDER.glob("davinci*")):
        return True
    tool = shutil.which("npu-smi")
    try:
        return tool is not None and subprocess.run([tool, "info"], capture_output=True, timeout=20).returncode == 0
    except subprocess.TimeoutExpired:
        return True  # only a driver keeps it waiting


def has_cann() -> bool:
    """Whether CANN's runtime, or the dry run's stand-in for it, is on the library path."""
    try:
        ctypes.CDLL("libascendcl.so", mode=os.RTLD_LAZY)
    except OSError:
        return False
    return True


def hide_unusable_torch_npu() -> None:
    """Call before importing torch. Without CANN, an installed torch-npu makes `import torch` itself fail."""
    if "torch_npu" in sys.modules or importlib.util.find_spec("torch_npu") is None or has_cann():
        return
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    sys.modules["torch_npu"] = None  # type: ignore[assignment]  # transformers imports it wherever it finds it


def cache_folder() -> Path:
    """Where npu-tts keeps what it can rebuild."""
    if chosen := os.environ.get("NPU_TTS_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "npu-tts"
