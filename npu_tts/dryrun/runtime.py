"""Loads the stand-in library (runtime.c) into this process."""

import ctypes
import os
import threading

from npu_tts.dryrun.counters import OTHER_KERNELS, TOTALS
from npu_tts.platform.chips import reported

# What an operator did in the stand-in, as bits. runtime.c has the same list.
WAITED, DOWNLOADED, ROUND_TRIP, LEGACY, SIZED, AFTER_UNSEEN, REFUSED = (1 << bit for bit in range(7))

library = ctypes.PyDLL("libascendcl.so")
library.standin_zero.argtypes = ctypes.c_void_p, ctypes.c_size_t
library.standin_add_time.argtypes = (ctypes.c_int64,) * 3
library.standin_mine.restype = library.standin_log.restype = ctypes.c_void_p
library.standin_host_ns.restype = ctypes.c_int64
chip = reported(os.environ["NPU_TTS_DRY_RUN_SOC"])
chip_family = chip.family.name

_COUNTERS = {name: index for index, name in enumerate((*TOTALS, *OTHER_KERNELS))}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.issued = (ctypes.c_int64 * 2).from_address(library.standin_mine())  # launches and syncs, so far
        self.logged = ctypes.c_int64.from_address(library.standin_mine() + 16)  # the words in its log


this_thread = _Thread()


def count_fallback() -> None:
    library.standin_count(_COUNTERS["cpu_fallbacks"])


def count_layout_copy() -> None:
    """Counts a kernel that CANN adds by itself, with no launch from the host."""
    library.standin_device_work(_COUNTERS["device_kernels"])
    library.standin_device_work(_COUNTERS["layout_copy"])


def count_launch(kind: str) -> None:
    """Counts a kernel that was not launched through torch-npu."""
    library.standin_launch(_COUNTERS[kind])
