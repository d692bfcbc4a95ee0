"""Rules for keys that the loader silently ignores, or that do nothing on an NPU."""

from collections.abc import Iterator
from typing import Any

from npu_tts.config.document import Section, shown
from npu_tts.config.findings import Findings, did_you_mean, error, warning
from npu_tts.config.omni import legacy, options, schema
from npu_tts.config.omni.deployment import entries, npu_block, platform_values
from npu_tts.config.omni.effective import EffectiveConfig, stage_count
from npu_tts.config.omni.rules.base import LOADER, issue_url, rule
from npu_tts.config.stock_pipelines import RUNTIME_CONFIG
from npu_tts.platform.releases import before, since

# Each is read only behind a test for CUDA, in qwen3_code_predictor.py, qwen3_tts_code2wav.py or voxcpm2_talker.py.
_CUDA_ONLY = (
    *(f"code_predictor_{name}" for name in ("prefix_graphs", "kv_cache", "fused", "fused_sampling")),
    *("decode_cudagraph_capture_sizes", "decode_cudagraph_batch_sizes", "decode_cudagraph_extra_capture_shapes"),
    *("decode_compile_shapes", "decode_enable_tf32", "decode_time_major_conv", "decode_cudnn_benchmark"),
    *("enable_unified_decode_graph", "enable_vae_cuda_graph", "enable_cfm_cuda_graph", "enable_cfm_prealloc_output"),
    *("cuda_mps", "enable_flashinfer_autotune"),
)
_NEED_INDUCTOR = "enable_loc_dit_fused_qkv", "enable_loc_dit_fused_mlp", "enable_loc_dit_zero_dt_cache"


def _stage_lists(cfg: EffectiveConfig) -> Iterator[dict[Any, Section]]:
    merged = cfg.deployment.merged
    yield from [entries(merged, "stage_args")] if cfg.deployment.legacy else map(entries, (merged, npu_block(merged)))


def _switches(cfg: EffectiveConfig) -> Iterator[Section]:
    yield from (cfg.top, cfg.extra)
    for stage in cfg.stages.values():
        runtime = stage.section("hf_overrides").get(RUNTIME_CONFIG)
        yield from (stage, stage.section("additional_config"), *([runtime] if isinstance(runtime, Section) else []))


@rule(LOADER)
def ignored_top_level(cfg: EffectiveConfig) -> Findings:
    file, older = cfg.deployment.merged, cfg.deployment.legacy
    read = schema.LEGACY_TOP_LEVEL if older else schema.TOP_LEVEL
    if cfg.release not in (schema.LEGACY if older else schema.DEPLOY):
        return
    for key in file.without(*file.templates):
        if key in read and cfg.release not in read[key]:
            yield warning(file, key, f"{key} is ignored before 0.{read[key][0]}.", "Remove it, or upgrade.")
        elif key not in read:
            per_stage = key in schema.STAGE_KEYS or key in schema.WIRING
            fix = f"Move it into each stage{' under engine_args' * older}." if per_stage else did_you_mean(key, read)
            if key in options.of(cfg.port) or key == RUNTIME_CONFIG:
                fix = "Move it under hf_overrides, in stage 0."
            yield warning(file, key, f"{key} is ignored at the top level.", fix)


@rule(LOADER, schema.DEPLOY)
def ignored_platform(cfg: EffectiveConfig) -> Findings:
    if cfg.deployment.legacy:
        return
    platforms, block = cfg.deployment.merged.section("platforms"), npu_block(cfg.deployment.merged)
    for name in platforms.without("npu", *schema.OTHER_PLATFORMS):
        yield warning(platforms, name, f"The block platforms.{name} is never applied.", "Name it npu, in lower case.")
    for key in block:
        if cfg.release not in schema.PLATFORM_BLOCK.get(key, ()):
            fix = "Move it into an entry of platforms.npu.stages, or to the top level."
            yield warning(block, key, f"{key} is ignored directly under platforms.npu.", fix)


@rule(LOADER)
def ignored_stage(cfg: EffectiveConfig) -> Findings:
    count = 0 if cfg.deployment.legacy else stage_count(cfg.kind, cfg.top)
    own, *others = _stage_lists(cfg)
    for stages in (own, *others):
        for stage_id, entry in stages.items():
            ignored = f"The entry with stage_id {shown(stage_id)} is ignored"
            if type(stage_id) is not int:
                yield warning(entry, "stage_id", f"{ignored}: that is not an integer.", "Write it without quotes.")
            elif count and stage_id not in range(count):
                yield warning(entry, "stage_id", f"{ignored}: the pipeline has no such stage.", "Remove it.")
            elif stage_id not in own:
                yield warning(entry, "stage_id", f"{ignored}: stages has no entry for it.", "Add one there too.")


@rule(LOADER)
def repeated_stage(cfg: EffectiveConfig) -> Findings:
    key = "stage_args" if cfg.deployment.legacy else "stages"
    for file in cfg.deployment.files:
        for entry in file.sections(key):
            if (last := entries(file, key)[entry["stage_id"]]) is not entry:
                message = f"stage_id {entry['stage_id']} comes again on line {last.place.line}, so one entry is lost."
                yield warning(entry, "stage_id", message, "Give each stage one entry.")


@rule(LOADER)
def beside_engine_args(cfg: EffectiveConfig) -> Findings:
    own, *others = _stage_lists(cfg)
    structural = "stage_id", "engine_args", "runtime"
    strict: list[tuple[Section, tuple[str, ...]]]
    if cfg.deployment.legacy:
        strict = [(entry, (*schema.LEGACY_TOPOLOGY, *schema.WIRING)) for entry in own.values()]
    else:
        strict = [(entry, ()) for stages in others for entry in stages.values()]
        strict += [(entry, (*schema.PLACEMENT, *schema.WIRING)) for entry in own.values() if cfg.release < 22]
    for entry, read in strict:
        for key in entry.without(*structural, *read) if "engine_args" in entry else ():
            home = "runtime" if key in schema.PLACEMENT else "engine_args"
            yield warning(entry, key, f"{key} is ignored beside engine_args.", f"Move it under {home}.")


@rule(LOADER, range(20, 24))
def ignored_extras(cfg: EffectiveConfig) -> Findings:
    for entry in entries(cfg.deployment.merged).values():
        if entry.get("engine_extras"):
            yield warning(entry, "engine_extras", "engine_extras is ignored before 0.24.", "Move its keys up a level.")


@rule("vllm_omni/entrypoints/utils.py", schema.LEGACY)
def ignored_batch_size(cfg: EffectiveConfig) -> Findings:
    for entry in entries(cfg.deployment.merged, "stage_args").values():
        runtime, engine = entry.section("runtime"), entry.section("engine_args")
        if cfg.release < 18 and engine.get("max_num_seqs", 1) not in (1, runtime.get("max_batch_size")):
            yield warning(engine, "max_num_seqs", "max_num_seqs is overwritten on 0.16.", "Use runtime.max_batch_size.")
        if cfg.release >= 18 and runtime.get("max_batch_size", 1) not in (1, engine.get("max_num_seqs")):
            yield warning(runtime, "max_batch_size", "max_batch_size is ignored from 0.18.", "Use max_num_seqs.")


@rule(LOADER, schema.DEPLOY)
def undone_by_base(cfg: EffectiveConfig) -> Findings:
    overlay = cfg.deployment.files[0]
    for stage_id, entry in entries(npu_block(cfg.deployment.merged)).items():
        wins = platform_values(entry)
        mine = platform_values(entries(overlay).get(stage_id, Section(overlay.place)))
        for key in mine.without(*schema.MERGED, "env"):
            if key in wins and wins[key] != mine[key] and wins.at(key).file != overlay.place.file:
                message = f"{key} is overridden by the base file's platforms.npu: {shown(wins[key])} at {wins.at(key)}."
                yield warning(mine, key, message, "Set it under platforms.npu.stages in this file.")


@rule("vllm_omni/entrypoints/utils.py", schema.LEGACY)
def ignored_flag(cfg: EffectiveConfig) -> Findings:
    for stage_id, stage in cfg.stages.items() if cfg.deployment.legacy else ():
        flags = cfg.flags.of(stage_id)
        for key in flags:
            if stage.get(key, flags[key]) != flags[key]:
                message = f"{key} is ignored: a stage_args file overrides flags, and {stage.at(key)} sets it."
                yield warning(flags, key, message, "Change it in the file.")


@rule("vllm_omni/config/omni_config.py")
def unknown_key(cfg: EffectiveConfig) -> Findings:
    known = {*schema.STAGE_KEYS, *schema.WIRING, *legacy.TOPOLOGY_KEYS, "async_chunk"}
    if cfg.release >= 32:
        known.add("model_runner")
    for entry in entries(cfg.deployment.merged).values():
        runtime = entry.section("runtime")
        for key in runtime.without(*schema.PLACEMENT, "process"):
            fix = "Move it up a level." if key in known else did_you_mean(key, schema.PLACEMENT)
            yield warning(runtime, key, f"{key} is ignored under runtime.", fix)
    refused = cfg.release == 30 and not cfg.deployment.legacy
    for stage in cfg.stages.values() if cfg.kind else ():
        for key in stage.without(*known):
            fix = "Move it under default_sampling_params." if key in schema.SAMPLING_KEYS else did_you_mean(key, known)
            if key in options.of(cfg.port) or key == RUNTIME_CONFIG:
                fix = "Move it under hf_overrides."
            if refused:
                yield error(stage, key, f"{key} is not a setting of a stage, so the server refuses to start.", fix)
            else:
                yield warning(stage, key, f"{key} is not a known setting of a stage, and may be ignored.", fix)


@rule(issue_url(4925))
def cuda_only(cfg: EffectiveConfig) -> Findings:
    for section in _switches(cfg):
        for key in section.pick(_CUDA_ONLY):
            if section[key]:
                yield warning(section, key, f"{key} does nothing on an NPU: only CUDA code reads it.", "Remove it.")


@rule(issue_url(7207), before(30))
def needs_inductor(cfg: EffectiveConfig) -> Findings:
    for section in _switches(cfg):
        for key in section.pick(_NEED_INDUCTOR):
            if section[key]:
                message = f"{key} does nothing on an NPU before 0.30: it is skipped where there is no Inductor."
                yield warning(section, key, message, "Remove it, or upgrade.")


@rule(LOADER, since(20))
def flag_for_no_stage(cfg: EffectiveConfig) -> Findings:
    for stage_id in cfg.flags.by_stage.keys() - cfg.stages.keys():
        message = f"stage_overrides for stage {stage_id} are ignored: the pipeline has no such stage."
        yield warning(cfg.flags.of(stage_id), "stage_overrides", message, "Remove them.")


NAMES = frozenset(each.name for each in rule.rules if each.check.__module__ == __name__)
