"""The config of a server that is starting: resolved or completed, checked, and written where vLLM-Omni can read it."""

import atexit
import json
import os
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

import torch
import vllm_omni
import yaml
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from npu_tts.config import document, models
from npu_tts.config.document import Section
from npu_tts.config.omni import Flags, Wishes, schema
from npu_tts.config.omni.complete import Completed, complete
from npu_tts.config.resolution import PROFILES
from npu_tts.errors import InputError, NpuTtsError
from npu_tts.platform import hardware
from npu_tts.platform.hardware import Hardware
from npu_tts.platform.releases import WITH_OUR_PIPELINE
from npu_tts.serving import active_release, logger, register

_WRITTEN = "NPU_TTS_SERVED_CONFIG"  # tells the engine, and further API servers, that this file has been through here
_UPSTREAM = Path(vllm_omni.__file__).resolve().parent
_FILE_KEYS = "deploy_config", "stage_configs_path"
_JUDGED = (schema.STAGE_KEYS & schema.TYPES.keys()) - {"trust_remote_code", "model_arch"}
_JUDGED |= {"async_chunk", "quantization_config", "worker_cls"}


def without_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """For the releases that hand over every argument, typed or not."""
    defaults = {field.name: field.default for field in fields(EngineArgs)}
    return {key: value for key, value in settings.items() if key not in defaults or value != defaults[key]}


def choose(model_name: str, settings: dict[str, Any], speech_api: bool) -> dict[str, str | None]:
    """The arguments to change. A program that builds its own `Omni` writes prompts for the stock stages."""
    release, given = active_release(), [os.fspath(settings[key]) for key in _FILE_KEYS if settings.get(key)]
    assert release is not None
    register()
    model = _model(model_name, settings.get("revision"))
    if model is None or len(given) > 1 or given == [os.environ.get(_WRITTEN)]:  # upstream refuses two files
        return {}
    aligned = settings.get("forced_aligner") or settings.get("forced_aligner_config")  # a further stock stage
    wishes = Wishes(_profile(), stock=bool(aligned) or not speech_api)
    file = document.read(_locate(given[0])) if given else None
    bundled = _bundled_as(file, model) if file else None
    if bundled and "NPU_TTS_PROFILE" not in os.environ and re.search("high_concurrency|batch", bundled.name):
        wishes = replace(wishes, profile="throughput")

    cards = _hardware(shared=settings.get("stage_id") is not None)
    flags = _flags(settings if release in schema.DEPLOY else without_defaults(settings))
    try:
        result = complete(None if bundled else file, model, cards, release, flags, wishes)
    except InputError as error:
        raise InputError(f"npu-tts refuses to start: {error}") from None
    _refuse_errors(result)
    path = _write(result.config)
    served = (
        f"{model.kind.family} on {cards.chip.soc} with {path}, on {'its own' if result.ours else 'the stock'} pipeline"
    )
    origin = f" {given[0]} is a CUDA config of vLLM-Omni's, so it was replaced." if bundled else ""
    origin = origin or (f" That is {given[0]}, with NPU settings where it was silent." if given else "")
    (logger.warning if bundled else logger.info)(
        "npu-tts serves %s.%s NPU_TTS_DISABLE=1 leaves the config alone.", served, origin
    )
    _report(result, may_switch=bool(given) and speech_api and not bundled and release in WITH_OUR_PIPELINE)
    key = "stage_configs_path" if "stage_args" in result.config else "deploy_config"
    return {other: None for other in _FILE_KEYS if settings.get(other)} | {key: path}


def _model(name: str, revision: str | None) -> models.Model | None:
    try:
        config = get_hf_file_to_dict("config.json", name, revision=revision)
    except Exception:  # not ours to judge: upstream goes on to other ways, and reports what it cannot read
        return None
    return models.described_by(config) if isinstance(config, dict) else None


def _profile() -> str:
    profile = os.environ.get("NPU_TTS_PROFILE") or PROFILES[0]
    if profile not in PROFILES:
        raise InputError(f"NPU_TTS_PROFILE is {profile}. Use one of: {', '.join(PROFILES)}.")
    return profile


def _locate(name: str) -> Path:
    """As upstream: a bare name may be one of its own files."""
    path, own = Path(name), _UPSTREAM / "deploy" / name
    return own if not path.exists() and path.parent == Path() and own.exists() else path


def _bundled_as(file: Section, model: models.Model) -> Path | None:
    """The file of upstream's that this is, or is an unchanged copy of."""
    for folder in ("deploy", "model_executor/stage_configs"):
        for path in sorted((_UPSTREAM / folder).glob(f"{model.kind.stock}*.yaml")):
            if document.read(path) == file and file.pick(("stages", "stage_args", "base_config")):
                beside = Path(file.place.file).parent / str(file.get("base_config"))
                if "base_config" not in file or (beside.is_file() and _bundled_as(document.read(beside), model)):
                    return path
    return None


def _hardware(shared: bool) -> Hardware:
    """Opens no device. Where stages start as separate servers, those already up must not count as other tenants."""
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


def _flags(settings: dict[str, Any]) -> Flags:
    by_stage: dict[int, dict[str, Any]] = {}
    overrides = settings.get("stage_overrides") or {}
    with suppress(ValueError, TypeError, AttributeError):  # upstream says what is wrong with them
        by_stage = {
            int(n): dict(each)
            for n, each in (json.loads(overrides) if isinstance(overrides, str) else overrides).items()
        }
    for key, value in settings.items():
        if value is not None and (match := re.fullmatch(r"stage_(\d+)_(.+)", key)):
            by_stage.setdefault(int(match[1]), {}).setdefault(match[2], value)
    judged = {key: _plain(value) for key, value in settings.items() if key in _JUDGED and not callable(value)}
    return Flags({key: value for key, value in judged.items() if value is not None and value != {}}, by_stage)


def _plain(value: Any) -> Any:
    """vLLM has parsed --compilation-config into an object by now."""
    if not is_dataclass(value):
        return value
    graphs = {key: getattr(value, key, None) for key in ("cudagraph_mode", "cudagraph_capture_sizes")}
    return {key: getattr(item, "name", item) for key, item in graphs.items() if item is not None}


def _refuse_errors(result: Completed) -> None:
    if errors := [str(finding) for finding in result.findings if finding.severity == "error"]:
        way_out = "NPU_TTS_DISABLE=1 starts vLLM-Omni without this check."
        raise InputError("\n".join(["npu-tts refuses to start with this config:", *errors, way_out]))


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


def _write(config: dict[str, Any]) -> str:
    folder = tempfile.mkdtemp(prefix="npu-tts-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = Path(folder, "config.yaml")
    path.write_text(yaml.safe_dump(config, sort_keys=False))
    os.environ[_WRITTEN] = str(path)
    return str(path)
