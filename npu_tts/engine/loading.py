"""From a model's name to a running engine."""

import os
import time
from typing import Any

from npu_tts.engine.device import open_target, with_defaults
from npu_tts.engine.dictionary import open_dictionary
from npu_tts.engine.engine import Engine
from npu_tts.engine.memory import with_cache_size
from npu_tts.engine.selfcheck.check import CheckResult, run_self_check
from npu_tts.engine.selfcheck.verdicts import MEMORY_ADVICE, brief, out_of_memory
from npu_tts.engine.spec import EngineSpec
from npu_tts.engine.synthesizer import Synthesizer, prepare
from npu_tts.errors import NpuTtsError
from npu_tts.models import Request
from npu_tts.models.checkpoint import locate
from npu_tts.models.families import frontend_of, port_of
from npu_tts.ops import Target
from npu_tts.options import Options


def load(
    model: str | os.PathLike[str], *, trial: Request | None = None, dictionary: Any = None, **options: Any
) -> Synthesizer:
    """Load a hub id, a folder or a model file, and capture all its graphs.

    The keywords are the fields of `npu_tts.options.Options`, and any start-up option that the model's page lists.
    A `trial` request is checked before the weights are read, so that a mistyped voice is refused at once.
    The `dictionary`, a mapping or a file, replaces words in every request.
    """
    started = time.perf_counter()
    chosen = with_defaults(Options.of(**options))
    words, folder = open_dictionary(dictionary), locate(model)
    frontend, chosen = frontend_of(folder, chosen.for_model), with_cache_size(chosen, folder)
    if trial:
        prepare(frontend, trial)
    return Synthesizer(frontend, open_engine(EngineSpec(port_of(folder).family, folder, chosen), started), words)


def open_engine(spec: EngineSpec, started: float) -> Engine:
    """Builds an engine on the fast paths that pass the self-check. Its cold start counts from `started`.

    The options must have been through `with_defaults`.
    """
    check = run_self_check(spec)
    target = open_target(spec.options, check.policy)
    _refuse_fallbacks(spec.options, target)
    before_engine = time.perf_counter() - started - (check.seconds or 0)
    try:
        engine = spec.build(target)
    except RuntimeError as error:
        if target.device.type == "cpu" or isinstance(error, NpuTtsError):
            raise
        raise _device_error(check, f"{type(error).__name__}: {error}") from error
    _refuse_fallbacks(spec.options, target)
    engine.cold_start["load"] += before_engine
    if check.seconds is not None:
        engine.cold_start["self_check"] = check.seconds
    return engine


def _refuse_fallbacks(options: Options, target: Target) -> None:
    if options.strict and target.policy.fallbacks:
        found = "".join(f"\n  {fallback}" for fallback in dict.fromkeys(target.policy.fallbacks))
        raise NpuTtsError(
            f"Strict mode allows no fallback. Switch these paths off by name, or do not use strict mode:{found}"
        )


def _device_error(check: CheckResult, message: str) -> NpuTtsError:
    """After a device error this process cannot trust the device, so it tries no fallback."""
    if out_of_memory(message):
        return NpuTtsError(f"The device ran out of memory while loading the model. {MEMORY_ADVICE}")
    check.forget()
    advice = "Switch the self-check on" if check.seconds is None else "Start again, and the self-check will run again"
    return NpuTtsError(
        f"The device failed while loading the model ({brief(message)}). {advice} to find the path that fails."
    )
