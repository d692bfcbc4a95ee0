"""Chooses and checks the config of a starting server, and writes it to a file that vLLM-Omni can read."""

import atexit
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from npu_tts.config import bundled, document, models
from npu_tts.config.omni import Flags, Overrides, schema
from npu_tts.config.omni.complete import Completed
from npu_tts.config.omni.flags import DRAIN_SECONDS, FILE_KEYS, without_written
from npu_tts.config.omni.startup import Startup, files_in
from npu_tts.errors import InputError, NpuTtsError
from npu_tts.models.families import family_in
from npu_tts.platform import hardware
from npu_tts.platform.hardware import Hardware
from npu_tts.platform.outputs import write_text
from npu_tts.platform.releases import WITH_OUR_PIPELINE
from npu_tts.serving import active_release, logger, register, stub

_WRITTEN = "NPU_TTS_SERVED_CONFIG"  # tells the engine and further API servers that this file is already checked
# A first start compiles kernels and loads the model twice, for the self-check. Upstream allows 300 and 600 seconds.
_START_TIMEOUTS = {"stage_init_timeout": 1800, "init_timeout": 1800}
_NOT_FOR_A_STAGE = {"model", "omni", "stage_id", "output_modalities"}


def without_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """Keep only the arguments that the user set. Some releases pass every argument, including the defaults."""
    defaults = {field.name: field.default for field in fields(EngineArgs)}
    return {key: value for key, value in settings.items() if key not in defaults or value != defaults[key]}


def choose(model_name: str, settings: dict[str, Any], speech_api: bool) -> dict[str, Any]:
    """Return the server's arguments to change.

    `speech_api` is False for a program that builds its own `Omni`. Its prompts need the stock stages.
    """
    release, given = active_release(), files_in(settings)
    assert release is not None
    register()
    bare = stub.needed_for(model_name, revision := settings.get("revision"))
    model = models.found(bare) if bare else _model(model_name, revision)
    if model is None or len(given) > 1 or given == [os.environ.get(_WRITTEN)]:  # upstream refuses two files
        return {}
    if _needs_foreign_pipeline(model, settings, speech_api and release in WITH_OUR_PIPELINE):
        logger.info("These arguments are for vLLM-Omni's own %s, so npu-tts leaves them alone.", model.foreign_pipeline)
        return {}
    startup = Startup.of(_with_options(model), settings, replace(Overrides.of_environment(), stock=not speech_api))
    cards = _hardware(shared=settings.get("stage_id") is not None)
    typed = settings if release in schema.DEPLOY else without_defaults(settings)
    flags = Flags.among(typed, _engine_flags() if release in WITH_OUR_PIPELINE else frozenset())
    result = startup.config(cards, release, flags, _folder(model_name, revision))
    path = _write(result.config)
    if result.ours:  # upstream's default, for a pipeline that it does not know, polls for every chunk
        os.environ.setdefault("VLLM_OMNI_EVENT_DRIVEN_ORCH", "1")
    pipeline = "its own" if result.ours else "the stock"
    said = f"npu-tts serves {model.port.name} on {cards.chip.soc} with {path}, on {pipeline} pipeline."
    if startup.replaced:
        said += f" {given[0]} is a CUDA config of vLLM-Omni's, so it was replaced."
    elif given:
        said += f" That file is {given[0]}, with NPU settings added for the keys that it lacks."
    (logger.warning if startup.replaced else logger.info)("%s NPU_TTS_DISABLE=1 leaves the config alone.", said)
    _report(result, may_switch=startup.own is not None and speech_api and release in WITH_OUR_PIPELINE)
    key = "stage_configs_path" if "stage_args" in result.config else "deploy_config"
    changes: dict[str, Any] = {other: None for other in FILE_KEYS if settings.get(other)} | {key: path}
    if result.ours and speech_api:
        changes |= {name: seconds for name, seconds in _START_TIMEOUTS.items() if name not in settings}
    if key == "deploy_config":
        changes |= without_written(settings)
    if speech_api and release in WITH_OUR_PIPELINE:
        changes["shutdown_timeout"] = settings.get("shutdown_timeout", DRAIN_SECONDS)
    if bare:
        return changes | _through_stub(model, bare, model_name, settings)
    return changes | ({"tokenizer": stub.write_tokenizer(_temporary_folder())} if result.ours else {})


def _needs_foreign_pipeline(model: models.Model, settings: dict[str, Any], can_be_ours: bool) -> bool:
    """Whether only the stock stages can serve this, for a model whose stock stages npu-tts has no rules for."""
    if not model.foreign_pipeline or not can_be_ours:
        return bool(model.foreign_pipeline)
    if files := files_in(settings):
        return document.read(bundled.locate(files[0])).get("pipeline") != model.port.pipeline
    return any(settings.get(key) is not None for key in ("stage_id", "stage_overrides"))


def _with_options(model: models.Model) -> models.Model:
    """A port that does not list its options for `lint` still names them in its family."""
    if model.port.options is not None:
        return model
    options = dict.fromkeys(family_in(model.port).decoder_options, object)
    return replace(model, port=replace(model.port, options=options))


def _engine_flags() -> frozenset[str]:
    """The arguments that this release hands to a stage, and not to its API server or its orchestrator."""
    from vllm_omni.config.stage_config import StageDeployConfig
    from vllm_omni.engine.arg_utils import OmniEngineArgs

    names = {field.name for kind in (OmniEngineArgs, StageDeployConfig) for field in fields(kind)}
    return frozenset(name for name in names - _NOT_FOR_A_STAGE if not name.startswith("omni_"))


def _folder(name: str, revision: str | None) -> Path | None:
    with suppress(InputError):  # the name may mean something to vLLM
        return models.path_of(name, revision)
    return None


def _through_stub(model: models.Model, checkpoint: Path, name: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Point vLLM at a stub folder. Clients still call the model by the name that the user gave."""
    model.port.check(checkpoint)
    stub.write(folder := _temporary_folder(), checkpoint, model.port.architecture)
    served_as = settings.get("served_model_name") or [name]
    return {"model": str(folder), "model_tag": str(folder), "served_model_name": served_as}


def _model(name: str, revision: str | None) -> models.Model | None:
    def read(file: str) -> dict[str, Any] | None:
        try:
            content = get_hf_file_to_dict(file, name, revision=revision)
        except Exception:  # upstream tries other ways to read it, and reports the error itself
            return None
        return content if isinstance(content, dict) else None

    with suppress(InputError):
        return models.described(read) or models.find(name, revision)
    return None


def _hardware(shared: bool) -> Hardware:
    """This opens no device. With `shared`, the stages are separate servers, so the memory in use is ignored."""
    idle = hardware.named(torch.get_device_module("npu").get_device_name(0))
    try:
        found = hardware.detect()
    except NpuTtsError as error:
        found = None
        logger.warning("%s", error)
    if found is None:
        logger.warning("npu-smi shows no card, so npu-tts plans for an idle one of %g GiB.", idle.total_gib)
        return idle
    return replace(found, chip=idle.chip, free_gib=() if shared else found.free_gib)


def _report(result: Completed, may_switch: bool) -> None:
    for note in result.notes:
        logger.info("%s", note)
    if may_switch and not result.ours:
        logger.info(
            "This config is written for the stock stages, so it stays on them. For the faster npu-tts pipeline, "
            "serve with no config, or start from `npu-tts config resolve`."
        )
    for finding in result.findings:
        (logger.warning if finding.severity == "warning" else logger.info)("%s", finding)


def _temporary_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="npu-tts-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _write(config: dict[str, Any]) -> str:
    path = _temporary_folder() / "config.yaml"
    write_text(path, yaml.safe_dump(config, sort_keys=False))
    os.environ[_WRITTEN] = str(path)
    return str(path)
