"""The process of one contender: `python -m benchmarks.worker NAME FOLDER DEVICE DTYPE`.

It first prints its versions and device. It then answers each line of JSON, `["time" or "profile", frames]`, with JSON.
"""

import gc
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from benchmarks import contenders
from benchmarks.contenders import Speak
from npu_tts.bench.traces import Json
from npu_tts.dryrun import counting
from npu_tts.platform.host import hide_unusable_torch_npu, in_dry_run
from npu_tts.tracing import facts

_PEERS = ("qwen-tts", "qwen-tts-hf", "voxcpm", "faster-qwen3-tts")


def _timed(speak: Speak, frames: int) -> Json:
    """No sync is needed: once the samples are on the host, the device has finished."""
    with counting() if in_dry_run() else nullcontext(Counter[str]()) as counts:
        started, used = time.perf_counter(), time.process_time()
        samples = len(speak(frames))
        seconds, used = time.perf_counter() - started, time.process_time() - used
    totals = {key: counts[key] for key in ("host_launches", "device_kernels") if in_dry_run()}
    return {"samples": samples, "seconds": seconds, "cpu_seconds": used, **totals}


def _profiled(speak: Speak, frames: int, device: str) -> Json:
    """By operator, or by kernel on a GPU: its own seconds, and its calls."""
    from torch import profiler

    on_gpu = device == "cuda"
    with profiler.profile(activities=[getattr(profiler.ProfilerActivity, "CUDA" if on_gpu else "CPU")]) as recording:
        speak(frames)
    clock = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    events = (event for event in recording.key_averages() if not event.is_user_annotation)
    return {event.key: (getattr(event, clock) / 1e6, event.count) for event in events}


def main(name: str, checkpoint: str, device: str, dtype: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # some contenders print to stdout
    hide_unusable_torch_npu()
    folder, load = Path(checkpoint), contenders.LOADERS[name]
    speak, about = load(folder, device, dtype), {"versions": facts.versions(*_PEERS), "gpu": None}
    around: Callable[[int], AbstractContextManager[Any]] = nullcontext
    if device == "npu" and name == "makers" and contenders.is_qwen(folder):  # the others run correctly on zeros
        from benchmarks.recorded_reads import RecordedReads

        around = RecordedReads(load(folder, "cpu", "float32")).replaying
    if device == "cuda":
        about["gpu"] = sys.modules["torch"].cuda.get_device_name()
    gc.freeze()  # a collection that walked all of torch and transformers would outlast a whole run of ours
    replies.write(json.dumps(about) + "\n")
    for line in sys.stdin:
        task, frames = json.loads(line)
        with around(frames):
            reply = _timed(speak, frames) if task == "time" else _profiled(speak, frames, device)
        replies.write(json.dumps(reply) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
