"""Rules for keys that the loader silently ignores, or that do nothing on an NPU."""

from collections.abc import Iterator
from typing import Any

from npu_tts.config.document import Section, shown
from npu_tts.config.findings import error, warning
from npu_tts.config.omni import legacy, options, schema
from npu_tts.config.omni.case import Case, stage_count
from npu_tts.config.omni.deployment import entries, npu_block, platform_values
from npu_tts.config.omni.rules.base import LOADER, Faults, meant, rule, thread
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


def _stage_lists(case: Case) -> Iterator[dict[Any, Section]]:
    merged = case.deployment.merged
    yield from [entries(merged, "stage_args")] if case.deployment.legacy else map(entries, (merged, npu_block(merged)))


def _switches(case: Case) -> Iterator[Section]:
    yield from (case.top, case.extra)
    for stage in case.stages.values():
        runtime = stage.section("hf_overrides").get(RUNTIME_CONFIG)
        yield from (stage, stage.section("additional_config"), *([runtime] if isinstance(runtime, Section) else []))


@rule(LOADER)
def ignored_top_level(case: Case) -> Faults:
    file, older = case.deployment.merged, case.deployment.legacy
    read = schema.LEGACY_TOP_LEVEL if older else schema.TOP_LEVEL
    if case.release not in (schema.LEGACY if older else schema.DEPLOY):
        return
    for key in file.without(*file.templates):
        if key in read and case.release not in read[key]:
            yield warning(file, key, f"{key} is ignored before 0.{read[key][0]}.", "Remove it, or upgrade.")
        elif key not in read:
            per_stage = key in schema.STAGE_KEYS or key in schema.WIRING
            fix = f"Move it into each stage{' under engine_args' * older}." if per_stage else meant(key, read)
            if key in options.of(case.port) or key == RUNTIME_CONFIG:
                fix = "Move it under hf_overrides, in stage 0."
            yield warning(file, key, f"{key} is ignored at the top level.", fix)


@rule(LOADER, schema.DEPLOY)
def ignored_platform(case: Case) -> Faults:
    if case.deployment.legacy:
        return
    platforms, block = case.deployment.merged.section("platforms"), npu_block(case.deployment.merged)
    for name in platforms.without("npu", *schema.OTHER_PLATFORMS):
        yield warning(platforms, name, f"The block platforms.{name} is never applied.", "Name it npu, in lower case.")
    for key in block:
        if case.release not in schema.PLATFORM_BLOCK.get(key, ()):
            fix = "Move it into an entry of platforms.npu.stages, or to the top level."
            yield warning(block, key, f"{key} is ignored directly under platforms.npu.", fix)


@rule(LOADER)
def ignored_stage(case: Case) -> Faults:
    count = 0 if case.deployment.legacy else stage_count(case.kind, case.top)
    own, *others = _stage_lists(case)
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
def repeated_stage(case: Case) -> Faults:
    key = "stage_args" if case.deployment.legacy else "stages"
    for file in case.deployment.files:
        for entry in file.sections(key):
            if (last := entries(file, key)[entry["stage_id"]]) is not entry:
                message = f"stage_id {entry['stage_id']} comes again on line {last.place.line}, so one entry is lost."
                yield warning(entry, "stage_id", message, "Give each stage one entry.")


@rule(LOADER)
def beside_engine_args(case: Case) -> Faults:
    own, *others = _stage_lists(case)
    structural = "stage_id", "engine_args", "runtime"
    strict: list[tuple[Section, tuple[str, ...]]]
    if case.deployment.legacy:
        strict = [(entry, (*schema.LEGACY_TOPOLOGY, *schema.WIRING)) for entry in own.values()]
    else:
        strict = [(entry, ()) for stages in others for entry in stages.values()]
        strict += [(entry, (*schema.PLACEMENT, *schema.WIRING)) for entry in own.values() if case.release < 22]
    for entry, read in strict:
        for key in entry.without(*structural, *read) if "engine_args" in entry else ():
            home = "runtime" if key in schema.PLACEMENT else "engine_args"
            yield warning(entry, key, f"{key} is ignored beside engine_args.", f"Move it under {home}.")


@rule(LOADER, range(20, 24))
def ignored_extras(case: Case) -> Faults:
    for entry in entries(case.deployment.merged).values():
        if entry.get("engine_extras"):
            yield warning(entry, "engine_extras", "engine_extras is ignored before 0.24.", "Move its keys up a level.")


@rule("vllm_omni/entrypoints/utils.py", schema.LEGACY)
def ignored_batch_size(case: Case) -> Faults:
    for entry in entries(case.deployment.merged, "stage_args").values():
        runtime, engine = entry.section("runtime"), entry.section("engine_args")
        if case.release < 18 and engine.get("max_num_seqs", 1) not in (1, runtime.get("max_batch_size")):
            yield warning(engine, "max_num_seqs", "max_num_seqs is overwritten on 0.16.", "Use runtime.max_batch_size.")
        if case.release >= 18 and runtime.get("max_batch_size", 1) not in (1, engine.get("max_num_seqs")):
            yield warning(runtime, "max_batch_size", "max_batch_size is ignored from 0.18.", "Use max_num_seqs.")


@rule(LOADER, schema.DEPLOY)
def undone_by_base(case: Case) -> Faults:
    overlay = case.deployment.files[0]
    for stage_id, entry in entries(npu_block(case.deployment.merged)).items():
        wins = platform_values(entry)
        mine = platform_values(entries(overlay).get(stage_id, Section(overlay.place)))
        for key in mine.without(*schema.MERGED, "env"):
            if key in wins and wins[key] != mine[key] and wins.at(key).file != overlay.place.file:
                message = f"{key} is overridden by the base file's platforms.npu: {shown(wins[key])} at {wins.at(key)}."
                yield warning(mine, key, message, "Set it under platforms.npu.stages in this file.")


@rule("vllm_omni/entrypoints/utils.py", schema.LEGACY)
def ignored_flag(case: Case) -> Faults:
    for stage_id, stage in case.stages.items() if case.deployment.legacy else ():
        flags = case.flags.of(stage_id)
        for key in flags:
            if stage.get(key, flags[key]) != flags[key]:
                message = f"{key} is ignored: a stage_args file overrides flags, and {stage.at(key)} sets it."
                yield warning(flags, key, message, "Change it in the file.")


@rule("vllm_omni/config/omni_config.py")
def unknown_key(case: Case) -> Faults:
    known = {*schema.STAGE_KEYS, *schema.WIRING, *legacy.TOPOLOGY_KEYS, "async_chunk"}
    if case.release >= 32:
        known.add("model_runner")
    for entry in entries(case.deployment.merged).values():
        runtime = entry.section("runtime")
        for key in runtime.without(*schema.PLACEMENT, "process"):
            fix = "Move it up a level." if key in known else meant(key, schema.PLACEMENT)
            yield warning(runtime, key, f"{key} is ignored under runtime.", fix)
    refused = case.release == 30 and not case.deployment.legacy
    for stage in case.stages.values() if case.kind else ():
        for key in stage.without(*known):
            fix = "Move it under default_sampling_params." if key in schema.SAMPLING_KEYS else meant(key, known)
            if key in options.of(case.port) or key == RUNTIME_CONFIG:
                fix = "Move it under hf_overrides."
            if refused:
                yield error(stage, key, f"{key} is not a setting of a stage, so the server refuses to start.", fix)
            else:
                yield warning(stage, key, f"{key} is not a known setting of a stage, and may be ignored.", fix)


@rule(thread(4925))
def cuda_only(case: Case) -> Faults:
    for section in _switches(case):
        for key in section.pick(_CUDA_ONLY):
            if section[key]:
                yield warning(section, key, f"{key} does nothing on an NPU: only CUDA code reads it.", "Remove it.")


@rule(thread(7207), before(30))
def needs_inductor(case: Case) -> Faults:
    for section in _switches(case):
        for key in section.pick(_NEED_INDUCTOR):
            if section[key]:
                message = f"{key} does nothing on an NPU before 0.30: it is skipped where there is no Inductor."
                yield warning(section, key, message, "Remove it, or upgrade.")


@rule(LOADER, since(20))
def flag_for_no_stage(case: Case) -> Faults:
    for stage_id in case.flags.by_stage.keys() - case.stages.keys():
        message = f"stage_overrides for stage {stage_id} are ignored: the pipeline has no such stage."
        yield warning(case.flags.of(stage_id), "stage_overrides", message, "Remove them.")


NAMES = frozenset(each.name for each in rule.rules if each.check.__module__ == __name__)
