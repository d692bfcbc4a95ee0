"""Records this process: with torch_npu's profiler on Ascend, and torch's own on CUDA and the CPU."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from npu_tts.errors import NpuTtsError
from npu_tts.profiler.readers.layout import captures_in
from npu_tts.profiler.recorders import parse
from npu_tts.tracing import ranges


def _ascend(folder: Path) -> Any:
    from torch_npu import profiler

    return profiler.profile(
        activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
        # Level0 has neither operator types nor the runtime's calls, which tie a replay to its stage.
        experimental_config=profiler._ExperimentalConfig(profiler_level=profiler.ProfilerLevel.Level1),
        on_trace_ready=profiler.tensorboard_trace_handler(str(folder)),
    )


def _native(folder: Path, cuda: bool) -> Any:
    activities = torch.profiler.ProfilerActivity
    return torch.profiler.profile(
        activities=[activities.CPU, *[activities.CUDA] * cuda],
        on_trace_ready=lambda done: done.export_chrome_trace(str(folder / "trace.json")),
    )


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """torch_npu's parser reports its progress on stdout, from processes of its own."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


@contextmanager
def recording(folder: Path, device: torch.device) -> Iterator[None]:
    """Profile the block into `folder`, which holds no other capture."""
    with _stdout_to_stderr(), _ascend(folder) if device.type == "npu" else _native(folder, device.type == "cuda"):
        if not torch.autograd._profiler_enabled():  # torch_npu only logs its failures
            raise NpuTtsError(
                "The profiler did not start; its reason is above. torch_npu's does not run under msprof, or with "
                "PROFILING_MODE set."
            )
        with torch.profiler.record_function("profiler warm-up"):  # a profiler's first range takes milliseconds
            pass
        with ranges.request():
            yield
    for capture in captures_in(folder):
        parse(capture)
