"""Builds a model's engine at real size, from its config alone."""

import gc
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from npu_tts.config import models
from npu_tts.config.models import Model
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

_CONFIGS = ["*.json", "*.yaml", "merges.txt"]
_MOST_SLOTS = 256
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
    """The least that a request needs besides its text."""
    clip = 0.1 * np.random.default_rng(0).standard_normal(_CLIP_SECONDS * _CLIP_RATE, np.float32), _CLIP_RATE
    needed = {"ref_audio": clip, "instruct": "A calm, clear voice, at a normal pace."}
    return {model.needs: needed[model.needs]} if model.needs else {}


def _slots_to_try(model: Model, chip: Chip, max_length: int) -> list[int]:
    """Powers of two, from the most whose KV caches fit beside the weights."""
    free = _USABLE * chip.memory_gib * 2**30 - 2 * (model.parameters + model.vocoder_parameters)
    sizes = [_MOST_SLOTS >> halvings for halvings in range(_MOST_SLOTS.bit_length())]
    return [slots for slots in sizes if slots == 1 or 2 * model.kv_values * max_length * slots < free]


def build(model: Model, folder: Path, chip: Chip, keywords: dict[str, object]) -> tuple[Synthesizer, Options]:
    """With no `batch_size`, it takes the largest that fits the card. A LoRA is left out, since it changes no shape."""
    WITHOUT_WEIGHTS.set(True)
    options = with_defaults(replace(Options.of(**keywords), device="npu", lora=None))
    check_names(options.off)
    frontend, npu = frontend_of(folder, options.for_model), torch.get_device_module("npu")
    npu.set_per_process_memory_fraction(_USABLE)
    tried = [options.batch_size] if "batch_size" in keywords else _slots_to_try(model, chip, options.max_length)
    for chosen in (replace(options, batch_size=slots) for slots in tried):
        policy = Autotuner(dict.fromkeys(options.off, "is switched off"))
        policy.times_weights = False  # the cost model gives NZ less than the timer's margin
        if options.self_check and options.autotune and options.graphs:
            policy.timer = Timer(torch.device(str(options.device)))
        try:
            return Synthesizer(
                frontend, EngineSpec(model.port.family, folder, chosen).build(open_target(chosen, policy))
            ), chosen
        except RuntimeError as error:
            if not out_of_memory(str(error)):
                raise
        gc.collect()
        npu.empty_cache()
    raise NpuTtsError(
        f"{model.name} with {tried[-1]} slots of {options.max_length:,} positions does not fit in the "
        f"{chip.memory_gib} GiB of a {chip.name}. Lower --batch-size or --max-length."
    )
