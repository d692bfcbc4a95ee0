"""This process's line to the stand-in library and to its run's findings."""

import ctypes
import json
import os
import sys
from pathlib import Path

import torch

from npu_tts.dryrun.build import OTHER_KERNELS
from npu_tts.dryrun.report import FINDINGS_FILE, TOTALS
from npu_tts.platform.chips import family_of
from npu_tts.platform.host import DRY_RUN_VARIABLE

WAITED, ROUND_TRIP = 1, 4  # what `standin_leave` reports, as in runtime.c

library = ctypes.PyDLL("libascendcl.so")
library.standin_zero.argtypes = ctypes.c_void_p, ctypes.c_size_t
chip_family = family_of(os.environ["NPU_TTS_DRY_RUN_SOC"]).name

_COUNTERS = {name: index for index, name in enumerate((*TOTALS, *OTHER_KERNELS))}
_findings = os.open(Path(os.environ[DRY_RUN_VARIABLE], FINDINGS_FILE), os.O_WRONLY | os.O_APPEND)
_TORCH = Path(torch.__file__).parent
_NOT_THE_CALLER = tuple(
    f"{folder}{os.sep}" for folder in (_TORCH, _TORCH.with_name("torch_npu"), Path(__file__).parent)
)


def note(kind: str, detail: str) -> None:
    """Record a finding against the innermost line that is neither torch's nor ours."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    finding = {"kind": kind, "file": frame.f_code.co_filename, "line": frame.f_lineno, "detail": detail}
    os.write(_findings, f"{json.dumps(finding)}\n".encode())


def count_fallback() -> None:
    library.standin_count(_COUNTERS["cpu_fallbacks"])


def count_layout_copy() -> None:
    """A kernel that CANN adds by itself, with no launch from the host."""
    library.standin_device_work(_COUNTERS["device_kernels"])
    library.standin_device_work(_COUNTERS["layout_copy"])


def count_launch(kind: str = "stand_in") -> None:
    """A kernel that did not go through torch-npu here."""
    library.standin_launch(_COUNTERS[kind])
