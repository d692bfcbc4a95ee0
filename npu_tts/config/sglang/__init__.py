"""Lint and resolve sglang-omni's configs, without importing it."""

from dataclasses import replace

from packaging.version import InvalidVersion, Version

from npu_tts.config.document import Section, shown
from npu_tts.config.findings import Finding, did_you_mean, error, note
from npu_tts.config.resolution import Resolution
from npu_tts.config.sglang import models, resolver, rules_layout, rules_loading, rules_memory, rules_npu, rules_speech
from npu_tts.config.sglang.effective import RELEASE, RULES, SglangConfig
from npu_tts.config.sglang.loader import REFUSED
from npu_tts.config.sglang.pipelines import OTHER_CLASSES, PIPELINES, default_class
from npu_tts.errors import InputError
from npu_tts.platform.hardware import Hardware

__all__ = ["RELEASE", "RULES", "is_config", "lint", "resolve", "serves"]

_RULE_MODULES = rules_loading, rules_layout, rules_memory, rules_npu, rules_speech  # importing them fills RULES
_STAGES = {stage for pipeline in PIPELINES.values() for stage in pipeline.stages}


def is_config(document: Section) -> bool:
    """Whether this is an sglang-omni config. It is recognised even if it lacks `config_cls`."""
    stages = document.get("stages")
    by_name = isinstance(stages, Section) and not _STAGES.isdisjoint(stages)
    bare = "model_path" in document and document.keys().isdisjoint(("stages", "stage_args", "base_config", "pipeline"))
    return "config_cls" in document or by_name or bare


def serves(model: str) -> bool:
    """Whether this hub id or folder is one of the models that we know on sglang-omni."""
    return models.find(model) is not None


def lint(document: Section, model: str | None, hardware: Hardware, release: str) -> list[Finding]:
    """`model` is the server's --model-path, which overrides `model_path` in the file."""
    fix = "Check it with that release's `sgl-omni config resolve` too."
    notes = [_found(note(document, "config_cls", text, fix), "other-release") for text in _release_notes(release)]
    name = document.get("config_cls")
    if isinstance(name, str) and name in PIPELINES:
        return RULES.run(SglangConfig(document, PIPELINES[name], model, hardware)) + notes
    if isinstance(name, str) and name.startswith(OTHER_CLASSES):
        raise InputError(f"{document.at('config_cls')}: {name} cannot be linted. npu-tts knows only: {models.NAMES}.")
    path = model or document.get("model_path")
    known = models.find(path) if isinstance(path, str) else None
    listed = f"Use one of: {', '.join(PIPELINES)}."
    fix = f"Use {default_class(known)}." if known else did_you_mean(name, PIPELINES, listed, 0.75)
    state = "missing" if name is None else f"{shown(name)}, which is not a class of sglang-omni {RELEASE}"
    unproven = note(document, "config_cls", rules_npu.unproven(known), rules_npu.TRY_IT)
    refused = error(document, "config_cls", f"config_cls is {state}, {REFUSED}.", fix)
    return [_found(refused, "unknown-class"), _found(unproven, rules_npu.not_proof.name), *notes]


def resolve(
    model: str, hardware: Hardware, release: str, profile: str = "latency", devices: tuple[int, ...] = (0,)
) -> Resolution:
    """Return a config that lints with no error or warning. If there is no such config, raise an InputError."""
    return resolver.resolve(model, hardware, profile, devices, _release_notes(release))


def _found(finding: Finding, rule: str) -> Finding:
    return replace(finding, rule=rule, source=f"sglang-omni {RELEASE}")


def _release_notes(release: str) -> list[str]:
    try:
        version = Version(release).public
    except InvalidVersion:
        raise InputError(f"{release!r} is not a version of sglang-omni. Write it like {RELEASE}.") from None
    text = f"npu-tts knows sglang-omni {RELEASE}. The keys and defaults of {version} may differ."
    return [] if version == RELEASE else [text]
