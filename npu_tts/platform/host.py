"""What this machine has, found without importing torch."""

import ctypes
import importlib.util
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

# These five names are all that the rest of npu-tts knows of the dry run.
DRY_RUN_VARIABLE = "NPU_TTS_DRY_RUN"  # `npu-tts dry-run` sets it to the folder of its run
FAULTS_VARIABLE = "NPU_TTS_DRY_RUN_FAULTS"
UNCOUNTED_VARIABLE = "NPU_TTS_DRY_RUN_UNCOUNTED"  # a child that is given a folder here stays out of the run's totals
triton_launcher: Callable[..., None] | None = None  # the dry run sets it when torch-npu is imported
clock: Callable[[], float] = time.monotonic  # the scheduler's. The dry run sets it to the device's estimated time

_DEVICE_FOLDER = Path("/dev")


def in_dry_run() -> bool:
    return DRY_RUN_VARIABLE in os.environ


def has_card() -> bool:
    """Whether an Ascend driver is running here, even if its cards are busy or hidden from this process."""
    if any(_DEVICE_FOLDER.glob("davinci*")):
        return True
    tool = shutil.which("npu-smi")
    if tool is None:
        return False
    from npu_tts.platform import child  # it needs psutil, which a Python under the dry run may lack

    return not child.run([tool, "info"], 20)[0]  # a timeout counts too, because only a driver makes it wait


def has_cann() -> bool:
    """Whether CANN's runtime, or the dry run's stand-in for it, is on the library path."""
    try:
        ctypes.CDLL("libascendcl.so", mode=os.RTLD_LAZY)
    except OSError:
        return False
    return True


def hide_unusable_torch_npu() -> None:
    """Call it before importing torch. Without CANN, an installed torch-npu breaks torch and transformers."""
    if "torch_npu" in sys.modules or importlib.util.find_spec("torch_npu") is None or has_cann():
        return
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    sys.modules["torch_npu"] = None  # type: ignore[assignment]  # transformers imports it wherever it finds it


def cache_folder() -> Path:
    """Where npu-tts keeps what it can rebuild."""
    if chosen := os.environ.get("NPU_TTS_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "npu-tts"
