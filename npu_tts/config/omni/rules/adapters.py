"""Rules for a LoRA that would not be merged, and for options of our engine that the stock stages would ignore."""

from pathlib import Path

from npu_tts.config.document import Section, shown
from npu_tts.config.findings import Findings, error, note, warning
from npu_tts.config.omni import options
from npu_tts.config.omni.effective import EffectiveConfig
from npu_tts.config.omni.options import LORA
from npu_tts.config.omni.rules.base import issue_url, rule
from npu_tts.config.stock_pipelines import RUNTIME_CONFIG, STARTUP_LORA
from npu_tts.options import mismatch
from npu_tts.platform.releases import WITH_OUR_PIPELINE, spell


@rule(issue_url(7108))
def lora(cfg: EffectiveConfig) -> Findings:
    for stage in cfg.stages.values() if cfg.kind else ():
        overrides = stage.section("hf_overrides")
        runtime = options.runtime_config(overrides) or Section(overrides.place)
        if not isinstance(overrides.get(RUNTIME_CONFIG), dict | None):
            message = f"{RUNTIME_CONFIG} is {shown(overrides[RUNTIME_CONFIG])}, which would be ignored."
            yield error(overrides, RUNTIME_CONFIG, message, "Make it keys and values.")
        named = [(s, key) for s, key in ((overrides, LORA), (runtime, STARTUP_LORA)) if s.get(key) is not None]
        if len(named) == 2 and overrides[LORA] != runtime[STARTUP_LORA]:
            message = f"{LORA} and {STARTUP_LORA}, at {runtime.at(STARTUP_LORA)}, name two adapters. Give only one."
            yield error(overrides, LORA, message, "Remove one of them.")
        elif named:
            yield from _adapter_findings(cfg, *named[0])
        for section in () if cfg.served_by_ours else (overrides.without(LORA), runtime.without(STARTUP_LORA)):
            for key in (key for key in section if "lora" in str(key).lower()):
                fix = f"Did you mean {LORA}, directly under hf_overrides?"
                yield error(section, key, f"{key} is not read, so no adapter would be merged.", fix)


def _adapter_findings(cfg: EffectiveConfig, section: Section, key: str) -> Findings:
    assert cfg.kind and cfg.port
    ours_can = cfg.port.options is None or LORA in cfg.port.options
    if wanted := mismatch(Path, section[key]):
        yield error(section, key, f"{key} is {shown(section[key])}, so no adapter can be merged.", f"Make it {wanted}.")
    elif cfg.served_by_ours and not ours_can:
        yield error(section, key, f"{key} names an adapter, and {cfg.port.title} takes none.", "Remove it.")
    elif not cfg.served_by_ours and cfg.release not in cfg.kind.lora_releases:
        message = f"{key} names an adapter, which the stock stages of vLLM-Omni 0.{cfg.release} cannot merge here."
        ours = f"Serve our pipeline, on vLLM-Omni {spell(WITH_OUR_PIPELINE)}, with any profile except safe."
        yield error(section, key, message, ours if ours_can else "Remove it.")
    else:
        message = f"{key} names the adapter {section[key]}, which is merged at load. Lint did not read its files."
        yield note(section, key, message, "The start fails if it is missing, or does not fit the model.")


@rule("npu_tts/serving/startup.py")
def stock_unread(cfg: EffectiveConfig) -> Findings:
    for stage in cfg.stages.values() if cfg.kind and not cfg.served_by_ours else ():
        overrides = stage.section("hf_overrides")
        for key in overrides.pick(options.of(cfg.port)).without(LORA):
            message = f"{key} is an option of our pipeline, and does nothing on the stock stages."
            yield warning(overrides, key, message, "Remove it, or serve our pipeline.")
