"""From a model's name to a running engine."""

import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from npu_tts.engine.device import open_target
from npu_tts.engine.engine import Engine
from npu_tts.engine.selfcheck.judge import Ruling, rule
from npu_tts.engine.selfcheck.spec import E, EngineSpec
from npu_tts.engine.selfcheck.switches import Switches
from npu_tts.engine.selfcheck.verdicts import MEMORY_ADVICE, brief, out_of_memory
from npu_tts.engine.synthesizer import Synthesizer, prepare
from npu_tts.errors import NpuTtsError
from npu_tts.models import Request
from npu_tts.models.checkpoint import locate
from npu_tts.models.families import frontend_of
from npu_tts.ops import Target


def open_engine(folder: Path, target: Target, **settings: Any) -> Engine:
    """How both `load` and the server start an engine."""
    return open_checked(Engine, folder, target, **settings)


def open_checked(
    build: Callable[..., E],
    folder: Path,
    target: Target,
    *,
    self_check: bool | None = None,
    strict: bool | None = None,
    off: str | Iterable[str] = (),
    **settings: Any,
) -> E:
    """`build(folder, target, **settings)`, on those of `target`'s fast paths that pass the self-check."""
    started, switches = time.perf_counter(), Switches.read(self_check, strict, off)
    spec = EngineSpec.of(build, folder, target, settings, switches.off)
    ruling = rule(spec, switches)
    target = spec.target(ruling.policy)
    _refuse_fallbacks(switches, target)
    before_engine = time.perf_counter() - started - (ruling.seconds or 0)
    try:
        engine = spec.engine(target)
    except RuntimeError as error:
        if target.device.type == "cpu" or isinstance(error, NpuTtsError):
            raise
        raise _device_error(ruling, f"{type(error).__name__}: {error}") from error
    _refuse_fallbacks(switches, target)
    engine.cold_start["load"] += before_engine
    if ruling.seconds is not None:
        engine.cold_start["self_check"] = ruling.seconds
    return engine


def _refuse_fallbacks(switches: Switches, target: Target) -> None:
    if switches.strict and target.policy.fallbacks:
        found = "".join(f"\n  {fallback}" for fallback in dict.fromkeys(target.policy.fallbacks))
        raise NpuTtsError(f"Strict mode allows no fallback. Switch these paths off by name, or leave it:{found}")


def _device_error(ruling: Ruling, message: str) -> NpuTtsError:
    """For a failure in this process, which no fallback can follow: the device may be poisoned."""
    if out_of_memory(message):
        return NpuTtsError(f"The device ran out of memory while loading the model. {MEMORY_ADVICE}")
    ruling.forget()
    advice = "Switch the self-check on" if ruling.seconds is None else "Start again, and the self-check will run anew"
    return NpuTtsError(f"The device failed while loading the model ({brief(message)}). {advice} to find a way round.")


def lora_option(lora: object) -> dict[str, Any]:
    """A start-up option is a JSON value, and a model that takes no adapter is told of none."""
    return {} if lora is None else {"lora": os.fspath(lora) if isinstance(lora, os.PathLike) else lora}


def load(
    model: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    batch_size: int = 8,
    max_length: int = 4096,
    lora: str | os.PathLike[str] | None = None,
    chunk_frames: int = 8,
    graphs: bool = True,
    fused: bool = True,
    triton: bool = True,
    int8: bool = False,
    nz: bool | None = None,
    stage_graphs: bool = False,
    off: str | Iterable[str] = (),
    strict: bool | None = None,
    self_check: bool | None = None,
    trial: Request | None = None,
    **options: Any,
) -> Synthesizer:
    """Load a hub id, a folder or a model file, and capture all its graphs.

    `batch_size` requests run at once, each with room for `max_length` positions of prompt and speech. `chunk_frames`
    are made between two waits for the device. `graphs=False` and `fused=False` give the plain path, and
    `triton=False` leaves out only our own kernels. `int8` quantises the weights that a frame reads many times. `nz`
    lays weights out in Ascend's tiles, which by default only 310P does.
    `stage_graphs` cuts a frame's graph into one per stage, for a profiler to tell apart. A `trial` request is checked
    first, so that a mistyped voice does not wait for the captures. `options` are the model's own start-up settings,
    which its page in docs/ lists. `lora` is an adapter, which is merged into the weights as they load.

    On a card, each fast path first has to pass a self-check, whose verdicts are cached. `off` names single paths to
    leave out, and `strict` makes a fallback an error. docs/self-check.md has these, and their environment variables.
    """
    started = time.perf_counter()
    target = open_target(device, dtype, fused, triton, int8, nz)
    folder = locate(model)
    options |= lora_option(lora)
    frontend = frontend_of(folder, options)
    if trial:
        prepare(frontend, trial)
    before_engine = time.perf_counter() - started
    options |= {"chunk_frames": chunk_frames, "graphs": graphs, "stage_graphs": stage_graphs}
    options |= {"off": off, "strict": strict, "self_check": self_check}
    engine = open_engine(folder, target, slots=batch_size, max_length=max_length, **options)
    engine.cold_start["load"] += before_engine
    return Synthesizer(frontend, engine)
