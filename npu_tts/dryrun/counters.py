"""The run's totals and its count for each kernel. They are in one file, which every process of the run maps."""

import os
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from npu_tts.errors import NpuTtsError
from npu_tts.platform.host import DRY_RUN_VARIABLE, in_dry_run

TOTALS = ("host_launches", "replays", "device_kernels", "syncs", "cpu_fallbacks", "graphs")
OTHER_KERNELS = ("legacy_kernel", "layout_copy", "stand_in", "triton")  # these come before CANN's own
_COUNTS_FILE, _NAMES_FILE = "counters", "kernels"  # runtime.c opens the first


def run_folder() -> Path:
    return Path(os.environ[DRY_RUN_VARIABLE])


def create(folder: Path, kernels: list[str]) -> None:
    (folder / _NAMES_FILE).write_text("\n".join(kernels))
    (folder / _COUNTS_FILE).write_bytes(bytes(8 * (len(TOTALS) + len(kernels))))


def kernel_names(folder: Path) -> list[str]:
    """The name of each counter after the totals."""
    return (folder / _NAMES_FILE).read_text().split()


def read(folder: Path) -> tuple[dict[str, int], dict[str, int]]:
    """The totals, and the counts of the kernels that ran, with the largest first."""
    counts = array("q", (folder / _COUNTS_FILE).read_bytes())
    kernels = Counter(dict(zip(kernel_names(folder), counts[len(TOTALS) :], strict=True)))
    return dict(zip(TOTALS, counts, strict=False)), dict((+kernels).most_common())


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """Counts a block inside a dry run. After the block, the counter holds what it added to each total and kernel."""
    if not in_dry_run():
        raise NpuTtsError("Launches can be counted only under `npu-tts dry-run`.")
    added: Counter[str] = Counter()
    before = read(run_folder())
    yield added
    for now, then in zip(read(run_folder()), before, strict=True):
        added.update(Counter(now) - Counter(then))
