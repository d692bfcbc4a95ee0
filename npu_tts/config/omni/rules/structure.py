"""Rules for a file that the release cannot load, or that names something that the release lacks."""

from npu_tts.config import models, stock_pipelines
from npu_tts.config.document import shown
from npu_tts.config.findings import Findings, error, note
from npu_tts.config.omni import schema
from npu_tts.config.omni.effective import EffectiveConfig
from npu_tts.config.omni.resolver import stock_runs
from npu_tts.config.omni.rules.base import LOADER, issue_url, rule
from npu_tts.platform import chips
from npu_tts.platform.releases import WITH_OUR_PIPELINE, before, since, spell

MIGRATE = "Convert it with `npu-tts config migrate`, and pass the result with --deploy-config."


@rule(issue_url(5266), since(20))
def old_schema(cfg: EffectiveConfig) -> Findings:
    if cfg.deployment.legacy and cfg.release in schema.LEGACY:
        yield note(cfg.deployment.merged, "stage_args", "stage_args will stop loading in 0.27.", MIGRATE)
    elif cfg.deployment.legacy:
        message = f"stage_args is a removed schema, so vLLM-Omni 0.{cfg.release} refuses to start."
        yield error(cfg.deployment.merged, "stage_args", message, MIGRATE)


@rule("vllm_omni/entrypoints/utils.py", before(20))
def new_schema(cfg: EffectiveConfig) -> Findings:
    if not cfg.deployment.legacy:
        message = f"vLLM-Omni 0.{cfg.release} needs stage_args and cannot read stages, so it fails to start."
        yield error(cfg.deployment.merged, "stages", message, "Write a file for it with `npu-tts config resolve`.")


@rule(LOADER)
def wrong_type(cfg: EffectiveConfig) -> Findings:
    for section, key in cfg.mistyped:
        message = f"{key} is {shown(section[key])}, which stops the start or is misread."
        yield error(section, key, message, f"Make it {schema.TYPES[key][0]}.")


@rule("vllm_omni/config/yaml_util.py")
def interpolated(cfg: EffectiveConfig) -> Findings:
    for section, key in cfg.interpolated:
        message = f"{key} is an interpolation, so lint could not check its value."
        yield note(section, key, message, "Write the value out to have it checked.")


@rule(issue_url(2467))
def missing_model(cfg: EffectiveConfig) -> Findings:
    if cfg.kind and cfg.stock(cfg.kind) and cfg.release not in cfg.kind.stock_releases:
        key = "model_arch" if "model_arch" in cfg.stages.get(0, ()) else "pipeline"
        message = (
            f"{key} selects the stock {cfg.kind.architectures[0]}, which only "
            f"{spell(cfg.kind.stock_releases)} have, so the server cannot start."
        )
        fix = f"On vLLM-Omni {spell(WITH_OUR_PIPELINE)}, serve it with no config or with pipeline: {cfg.kind.ours}."
        yield error(cfg.stages[0] if key == "model_arch" else cfg.top, key, message, fix)


@rule(LOADER)
def other_model(cfg: EffectiveConfig) -> Findings:
    if cfg.model is None:
        return
    kind, first = cfg.model.kind, cfg.stages.get(0, cfg.top)
    others = {name for other in models.every_kind() for name in (other.stock, other.ours, *other.architectures)}
    for section, key in ((cfg.top, "pipeline"), (first, "model_arch")):
        if section.get(key) in others - {kind.stock, kind.ours, *kind.architectures}:
            message = f"{key} is {section[key]}, which cannot load {cfg.model.name}."
            yield error(section, key, message, "Write a file for this model with `npu-tts config resolve`.")


@rule("vllm_omni/config/config_factory.py", since(20))
def unknown_pipeline(cfg: EffectiveConfig) -> Findings:
    name = cfg.top.get("pipeline")
    known = {name for kind in models.every_kind() for name in (kind.stock, kind.ours)}
    if name == "qwen3_tts_fused":
        message = "pipeline qwen3_tts_fused runs on CUDA only, so the server cannot start."
        yield error(cfg.top, "pipeline", message, f"Use our pipeline, {stock_pipelines.QWEN3_TTS.ours}.")
    elif name and name not in known and (cfg.kind or cfg.ours):
        usual = {cfg.kind.ours, cfg.kind.stock} if cfg.kind else {"a name that `npu-tts config resolve` writes"}
        message = f"pipeline {name} is not a known one, so the start may fail."
        report = error if cfg.ours else note  # another plugin may register it
        yield report(cfg.top, "pipeline", message, f"Use {' or '.join(sorted(usual))}.")


@rule(LOADER, since(30))
def gpu_runner(cfg: EffectiveConfig) -> Findings:
    for section in (cfg.top, *(cfg.stages.values() if cfg.release >= 32 else ())):
        if section.get("model_runner") == "v2":
            message = "model_runner v2 does not run on an NPU, so the server refuses to start."
            yield error(section, "model_runner", message, "Set it to v1, here or under platforms.npu.")


@rule("vllm_omni/distributed/omni_connectors/utils/initialization.py")
def missing_connector(cfg: EffectiveConfig) -> Findings:
    for stage in cfg.stages.values():
        for wiring in (stage.section("output_connectors"), stage.section("input_connectors")):
            for edge, name in wiring.items():
                if isinstance(name, str) and name not in cfg.deployment.connectors:
                    message = f"{edge} names the connector {name}, which is not defined, so no codes arrive."
                    yield error(wiring, edge, message, "Define it under connectors, or correct the name.")


@rule(issue_url(5251))
def unsupported_chip(cfg: EffectiveConfig) -> Findings:
    chip, model = cfg.hardware.chip, cfg.model
    if chip.family is chips.UNKNOWN:
        message = f"{chip.name} is an unknown chip, so lint could not check dtypes and graph limits."
        yield note(cfg.top, "chip", message, "Check --chip. `npu-tts doctor` names the chip of this host.")
        return
    needs_patches = chip.family.stock == "patched"
    if needs_patches and model and cfg.stock(model.kind) and not stock_runs(model, cfg.hardware, cfg.release):
        message = "On this chip upstream supports only Qwen3-TTS, and only from 0.24, so this may not start."
        yield note(cfg.top, "chip", message, f"Use our pipeline, on vLLM-Omni {spell(WITH_OUR_PIPELINE)}.")


@rule("npu_tts/config/models.py")
def unknown_model(cfg: EffectiveConfig) -> Findings:
    if cfg.kind is None:
        message = "The model is not one that npu-tts knows, so only the rules for every model were applied."
        yield note(cfg.top, "model", message, "For a supported model, give its folder or hub id with --model.")
