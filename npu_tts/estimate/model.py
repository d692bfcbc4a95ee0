"""Builds a model's engine at real size, from its config alone."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from npu_tts.config import models
from npu_tts.config.models import Model
from npu_tts.config.omni import memory, ours
from npu_tts.config.omni.plan import Overrides, Plan
from npu_tts.engine import Synthesizer
from npu_tts.engine.device import open_target, with_defaults
from npu_tts.engine.selfcheck.autotune import Autotuner
from npu_tts.engine.selfcheck.check import check_names
from npu_tts.engine.selfcheck.verdicts import out_of_memory
from npu_tts.engine.spec import EngineSpec
from npu_tts.errors import InputError, NpuTtsError
from npu_tts.graph.timer import Timer
from npu_tts.models.checkpoint import WITHOUT_WEIGHTS, locate
from npu_tts.models.families import family_in, frontend_of
from npu_tts.options import Options
from npu_tts.platform.chips import Chip
from npu_tts.platform.hardware import Hardware
from npu_tts.platform.releases import MAIN

_CONFIGS = ["*.json", "*.yaml", "merges.txt"]
_USABLE = 0.9  # of a card's memory. CANN and the kernels' workspaces take some, which the stand-in does not see
_CLIP_SECONDS, _CLIP_RATE = 5, 24_000


def identify(name: str) -> tuple[Model, Path | None]:
    """The release that `name` is or was tuned from, and its own files if it is not that release."""
    found = models.find(name)
    if found and not Path(name).expanduser().exists() and name.lower() in (found.hub_id.lower(), found.name.lower()):
        return found, None
    known = ", ".join(model.hub_id for model in models.every_model())
    try:
        path = (found and models.path_of(name)) or locate(name, only=_CONFIGS)
    except InputError as error:
        raise InputError(f"Unknown model: {error}\nThe released models are: {known}.") from None
    if (found := models.at(path)) is None:
        raise InputError(f"Unknown model: npu-tts has no port for {name}. The released models are: {known}.")
    return found, path


def with_configs(model: Model, own: Path | None, folder: Path) -> Path:
    """Fills `folder` with the release's configs, and links the model's own files over them."""
    write = family_in(model.port).write_configs
    if own and (own.is_file() or not write):
        return own
    if not write:
        return locate(model.hub_id, only=_CONFIGS)
    write(model.name, folder)
    for file in filter(Path.is_file, [*own.glob("*"), *own.glob("*/*")] if own else ()):
        link = folder / file.relative_to(own or "")
        link.parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(file.absolute())
    return folder


def settings_for(model: Model) -> dict[str, object]:
    """The least that a request needs besides its text. That has no numbers, so it needs no normaliser."""
    clip = 0.1 * np.random.default_rng(0).standard_normal(_CLIP_SECONDS * _CLIP_RATE, np.float32), _CLIP_RATE
    needed = {"ref_audio": clip, "instruct": "A calm, clear voice, at a normal pace."}
    return {"normalize": False} | ({model.needs: needed[model.needs]} if model.needs else {})


def _as_served(model: Model, chip: Chip, options: Options) -> Options:
    """With the number of slots that a server would get on an idle card."""
    overrides = Overrides(length=options.max_length, dtype=options.dtype)
    (stage,) = ours.tree(Plan(model, Hardware(chip, chip.memory_gib), MAIN, overrides))["stages"]
    return replace(options, batch_size=stage["max_num_seqs"].value)


def build(model: Model, folder: Path, chip: Chip, keywords: dict[str, object]) -> tuple[Synthesizer, Options]:
    """A LoRA is left out, since it changes no shape."""
    WITHOUT_WEIGHTS.set(True)
    options = with_defaults(replace(Options.of(**keywords), device="npu", lora=None))
    check_names(options.off)
    options = options if "batch_size" in keywords else _as_served(model, chip, options)
    planned = memory.planned_positions(model, options.batch_size, options.max_length)
    options = replace(options, cache_positions=options.cache_positions or planned)
    frontend = frontend_of(folder, options.for_model)
    torch.get_device_module("npu").set_per_process_memory_fraction(_USABLE)
    policy = Autotuner(dict.fromkeys(options.off, "is switched off"))
    policy.times_weights = False  # the cost model gives NZ less than the timer's margin
    if options.self_check and options.autotune and options.graphs:
        policy.timer = Timer(torch.device(str(options.device)))
    try:
        engine = EngineSpec(model.port.family, folder, options).build(open_target(options, policy))
    except RuntimeError as error:
        if not out_of_memory(str(error)):
            raise
        raise NpuTtsError(
            f"{model.name} with {options.batch_size} slots and {options.cache_positions:,} KV positions does not fit "
            f"in the {chip.memory_gib} GiB of a {chip.name}. Lower --batch-size, --max-length or --cache-positions."
        ) from None
    return Synthesizer(frontend, engine), options
