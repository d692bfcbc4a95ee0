"""Time and memory of `profile report` on large SYNTHETIC captures: python -m tests.profiler.scale DIR [KERNELS...]"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from tests.profiler.synthetic import LAYER, Synthetic, speech


def write(folder, shape, kernels):
    """`replayed` has 3 events for each kernel. `eager` has 16, as torch_npu gives a launch at Level1."""
    with Synthetic(folder) as capture:
        if shape == "replayed":
            speech(capture, frames=kernels // 1600, layers=100)
            return
        for first in range(0, kernels, 500):
            capture.range(
                f"stage:{'talker' if first % 1000 else 'code predictor'}", first * 20_000, (first + 500) * 20_000
            )
            for number in range(first, first + 500):
                kind, length = LAYER[number % len(LAYER)]
                capture.eager(kind, number * 20_000, number * 20_000 + 90_000, length)


def measure(path, scratch):
    """The report, its wall and CPU seconds, and its peak bytes, with the page written too."""
    command = sys.executable, "-m", "npu_tts", "profile", "report", path, "--json", "--html", scratch / "page.html"
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        text, (_, _, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    return json.loads(text), time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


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
