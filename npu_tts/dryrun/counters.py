"""The run's totals, its count for each kernel, and its estimated device time. Every process maps their one file."""

import os
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from npu_tts.costmodel.ranges import ENDS, Range
from npu_tts.errors import NpuTtsError
from npu_tts.platform.host import DRY_RUN_VARIABLE, in_dry_run

TOTALS = ("host_launches", "replays", "device_kernels", "syncs", "cpu_fallbacks", "graphs")
OTHER_KERNELS = ("legacy_kernel", "layout_copy", "stand_in", "triton")  # these come before CANN's own
TIME = "device_time_us"
NO_VALUES_VARIABLE = "NPU_TTS_DRY_RUN_NO_VALUES"  # see no_values.py
_COUNTS_FILE, _NAMES_FILE = "counters", "kernels"  # runtime.c opens the first


def run_folder() -> Path:
    return Path(os.environ[DRY_RUN_VARIABLE])


def create(folder: Path, kernels: list[str]) -> None:
    (folder / _NAMES_FILE).write_text("\n".join(kernels))
    (folder / _COUNTS_FILE).write_bytes(bytes(8 * (len(TOTALS) + len(kernels) + len(ENDS))))


def kernel_names(folder: Path) -> list[str]:
    """The name of each counter after the totals."""
    return (folder / _NAMES_FILE).read_text().split()


def read(folder: Path) -> tuple[dict[str, int], dict[str, int]]:
    """The totals, and the counts of the kernels that ran, with the largest first."""
    counts = array("q", (folder / _COUNTS_FILE).read_bytes())
    kernels = Counter(dict(zip(kernel_names(folder), counts[len(TOTALS) : -len(ENDS)], strict=True)))
    return dict(zip(TOTALS, counts, strict=False)), dict((+kernels).most_common())


def device_time(folder: Path) -> Range:
    """In microseconds."""
    return Range(*array("q", (folder / _COUNTS_FILE).read_bytes())[-len(ENDS) :]).times(1e-3)


class Counts(Counter[str]):
    """`counts["device_time_us"]` is the estimated time. It is no item, so that the items stay plain counts."""

    device_time_us: dict[str, float] | None = None

    def __missing__(self, key: str) -> Any:
        return self.device_time_us if key == TIME else 0


@contextmanager
def counting() -> Iterator[Counts]:
    """Counts a block inside a dry run. After the block, the counter holds what it added to each total and kernel."""
    if not in_dry_run():
        raise NpuTtsError("Launches can be counted only under `npu-tts dry-run`.")
    added, before, started = Counts(), read(run_folder()), device_time(run_folder())
    yield added
    added.device_time_us = device_time(run_folder()).minus(started).as_json()
    for now, then in zip(read(run_folder()), before, strict=True):
        added.update(Counter(now) - Counter(then))
