"""Time and memory of `profile report` on large SYNTHETIC captures: python -m tests.profiler.scale DIR [KERNELS...]"""

import io
import json
import math
import shutil
import sys
import time
from pathlib import Path

from tests.profiler.synthetic import EPOCH, LAYER, Synthetic, speech
from tests.support import measured_run

_SECOND, _ID_PREFIX = EPOCH // 10**9, 98765432


def _block(capture, shape):
    """Writes the events of less than a second, and returns at least how many kernels they hold."""
    if shape == "replayed":
        speech(capture, frames=8, layers=100)
        return 8 * 1600
    for first in range(0, 10_000, 500):
        capture.range(f"stage:{'talker' if first % 1000 else 'code predictor'}", first * 20_000, (first + 500) * 20_000)
        for number in range(first, first + 500):
            kind, length = LAYER[number % len(LAYER)]
            capture.eager(kind, number * 20_000, number * 20_000 + 90_000, length)
    return 10_000


def write(folder, shape, kernels):
    """`replayed` has 3 events for each kernel. `eager` has 16, as torch_npu gives a launch at Level1.

    One block of text is made, and is then repeated with new times and ids, which is many times faster.
    """
    with Synthetic(folder) as capture:
        files, blocks = (capture.trace, capture.table), (io.StringIO(), io.StringIO())
        (capture.trace, capture.table), capture.ids = blocks, _ID_PREFIX * 10**6
        size = _block(capture, shape)
        capture.trace, capture.table = files
        for file, block in zip(files, blocks, strict=True):
            text = block.getvalue()
            for number in range(1, math.ceil(kernels / size) + 1):
                file.write(text.replace(str(_ID_PREFIX), str(number)).replace(str(_SECOND), str(_SECOND + number)))


def measure(path, scratch):
    """The report, its wall and CPU seconds, and its peak bytes, with the page written too."""
    command = sys.executable, "-m", "npu_tts", "profile", "report", path, "--json", "--html", scratch / "page.html"
    started = time.perf_counter()
    text, _, cpu, peak = measured_run(*command)
    return json.loads(text), time.perf_counter() - started, cpu, peak


def main(scratch, *sizes):
    for shape in ("replayed", "eager"):
        for kernels in map(int, sizes or (500_000, 1_000_000, 2_000_000)):
            write(folder := Path(scratch, "capture"), shape, kernels)
            table = next(folder.glob("*/kernel_details.csv"))
            for name, path in [(shape, folder)] + [("table", table)] * (shape == "eager"):
                report, wall, cpu, peak = measure(path, Path(scratch))
                size = sum(file.stat().st_size for file in (table.parent.iterdir() if path.is_dir() else [path]))
                print(
                    f"{name:9}{report['kernel_count']:10,} kernels {size / 1e9:5.2f} GB on disk: "
                    f"{wall:5.1f} s, {cpu:5.1f} s of CPU, {peak / 1e9:.2f} GB of memory",
                    flush=True,
                )
            shutil.rmtree(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
