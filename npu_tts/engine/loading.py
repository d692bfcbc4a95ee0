"""From a model's name to a running engine."""

import os
import time
from pathlib import Path
from typing import Any

import torch

from npu_tts.engine.device import open_target
from npu_tts.engine.engine import Engine
from npu_tts.engine.synthesizer import Synthesizer, prepare
from npu_tts.models import Request, family_of
from npu_tts.models.checkpoint import locate
from npu_tts.ops import Target


def open_engine(folder: Path, target: Target, **settings: Any) -> Engine:
    """How both `load` and the server start an engine."""
    return Engine(folder, target, **settings)


def load(
    model: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    batch_size: int = 8,
    max_length: int = 4096,
    chunk_frames: int = 8,
    graphs: bool = True,
    fused: bool = True,
    triton: bool = True,
    int8: bool = False,
    nz: bool | None = None,
    stage_graphs: bool = False,
    trial: Request | None = None,
    **options: Any,
) -> Synthesizer:
    """Load a hub id or a folder, and capture all its graphs.

    `batch_size` requests run at once, each with room for `max_length` positions of prompt and speech. `chunk_frames`
    are made between two waits for the device. `graphs=False` and `fused=False` give the plain path, and
    `triton=False` leaves out only our own kernels. `int8` quantises the weights that a frame reads many times. `nz`
    lays weights out in Ascend's tiles, which by default only 310P does.
    `stage_graphs` cuts a frame's graph into one per stage, for a profiler to tell apart. A `trial` request is checked
    first, so that a mistyped voice does not wait for the captures. `options` are the model's own start-up settings,
    such as VoxCPM's `flow_steps`.
    """
    started = time.perf_counter()
    target = open_target(device, dtype, fused, triton, int8, nz)
    folder = locate(model)
    frontend = family_of(folder).frontend(folder)
    if trial:
        prepare(frontend, trial)
    before_engine = time.perf_counter() - started
    options |= {"chunk_frames": chunk_frames, "graphs": graphs, "stage_graphs": stage_graphs}
    engine = open_engine(folder, target, slots=batch_size, max_length=max_length, **options)
    engine.cold_start["load"] += before_engine
    return Synthesizer(frontend, engine)
