"""Rules for what sglang-omni refuses, on any chip, before it loads a weight."""

from collections.abc import Iterator
from typing import Any

from npu_tts.config.document import Section, shown
from npu_tts.config.findings import Finding, Findings, did_you_mean, error, note
from npu_tts.config.sglang import models, schema
from npu_tts.config.sglang.effective import RULES, SglangConfig
from npu_tts.config.sglang.loader import REFUSED
from npu_tts.config.sglang.memory import FRACTION, STATIC
from npu_tts.config.sglang.pipelines import default_class

_PLACED = ("gpu_id", "total_gpu_memory_fraction", "process_total_gpu_memory_fraction")
_FROM_VLLM = {
    "gpu_memory_utilization": STATIC,
    "enforce_eager": "disable_cuda_graph",
    "max_num_seqs": "max_running_requests",
    "max_num_batched_tokens": "max_prefill_tokens",
    "tensor_parallel_size": "the stage's tp_size",
    FRACTION: f"the stage's {FRACTION}",
}
_KNOWN_TO_SGLANG = ("attention_backend", "kv_cache_dtype", "device", "dtype", "model_path", "tp_size")
_COUNT = schema.required(schema.COUNT)
# Free-form keys that reach code which needs this kind of value.
_FREE_FORM = {
    **dict.fromkeys(("max_generate_length", "num_steps", "max_running_requests", "cuda_graph_max_bs"), _COUNT),
    **dict.fromkeys(("stream_stride", "stream_followup_stride", "stream_chunk_frames"), _COUNT),
    "stream_chunk_ramp": schema.COUNTS,
    STATIC: schema.SHARE,
}


@RULES("sglang_omni/config/path.py")
def unknown_key(cfg: SglangConfig) -> list[Finding]:
    return cfg.refused["key"]


@RULES("sglang_omni/config/schema.py")
def bad_value(cfg: SglangConfig) -> Findings:
    yield from cfg.refused["value"]
    if "model_path" not in cfg.document:
        yield error(cfg.top, "model_path", f"model_path is missing, {REFUSED}.", "Name the model's hub id or folder.")


@RULES("sglang_omni/config/sources.py, select_stages")
def bad_selector(cfg: SglangConfig) -> list[Finding]:
    return cfg.refused["selector"]


@RULES("sglang_omni/config/patch.py, require_no_conflicts")
def set_twice(cfg: SglangConfig) -> list[Finding]:
    return cfg.refused["twice"]


def _merged_into(value: Any) -> Iterator[Section]:
    """An anchor comes before its alias, so a key from above its mapping's first line came through `<<`."""
    if isinstance(value, Section) and any((at.line or 0) < (value.place.line or 0) for at in value.places.values()):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _merged_into(item)


@RULES("sglang_omni/config/sources.py, DuplicateKeyRefusingLoader")
def merge_key(cfg: SglangConfig) -> Findings:
    for section in _merged_into(cfg.document):
        fix = "Write the keys out, or set them for several stages under shared. A plain alias works too."
        yield error(section, "<<", f"Its YAML reader has no << merge, {REFUSED}.", fix)


@RULES("sglang_omni/models/registry.py")
def wrong_model(cfg: SglangConfig) -> Findings:
    for key, name in ("model_path", cfg.top.get("model_path")), ("config_cls", cfg.model_name):
        other = models.find(name or "")
        if other and other is not cfg.model:
            message = f"{key} does not fit: the class is {cfg.model.name}'s, and cannot load {name}."
            yield error(cfg.document, key, message, f"{other.name} needs config_cls: {default_class(other)}.")
            return


@RULES("sglang_omni/config/runtime.py, apply_typed_stage_kwargs")
def unknown_factory_key(cfg: SglangConfig) -> Findings:
    for name, stage in cfg.stages.items():
        factory, takes = stage["factory"], cfg.pipeline.takes(name)
        for key, value in factory.items():
            if key in takes or (value is None and key in schema.FACTORY):
                continue
            others = [other for other in cfg.stages if key in cfg.pipeline.takes(other)]
            if key in _PLACED:
                fix = f"Use the stage's gpu and {FRACTION}."
            elif others:
                fix = f"Move it to {others[0]}.factory."
            elif key in schema.ENGINE:
                fix = f"Move it to {cfg.model.engine}.engine."
            elif key == "max_new_tokens":
                fix = f"Use {cfg.model.cap_key}." if cfg.model.cap_key else "Send it with each request instead."
            else:
                fix = did_you_mean(key, takes, cutoff=0.75)
            yield error(factory, key, f"The factory of {cfg.model.name}'s {name} takes no {key}, {REFUSED}.", fix)


@RULES("sglang_omni/models/*/stages.py")
def bad_factory_value(cfg: SglangConfig) -> Findings:
    for name, stage in cfg.stages.items():
        factory = stage["factory"]
        for key in (key for key in factory if key in _FREE_FORM and key in cfg.pipeline.takes(name)):
            try:
                _FREE_FORM[key].read(factory[key])
            except ValueError:
                message = f"{key} is {shown(factory[key])}, so {name} fails at start."
                yield error(factory, key, message, f"Make it {_FREE_FORM[key].expects}.")


@RULES("sglang 0.5.22, ServerArgs")
def unknown_engine_key(cfg: SglangConfig) -> Findings:
    """SGLang has over 500 arguments, so this rule knows only the likely mistakes."""
    for key in cfg.engine:
        if key in schema.ENGINE or key in _KNOWN_TO_SGLANG:
            continue
        if key in _FROM_VLLM:
            fix = f"Use {_FROM_VLLM[key]}."
        elif key in cfg.pipeline.takes(cfg.model.engine):
            fix = "Move it under factory."
        elif key in schema.STAGE:
            fix = "Move it up, to the stage itself."
        elif key in ("max_new_tokens", "max_model_len"):
            fix = "Remove it."
        elif not (fix := did_you_mean(key, schema.ENGINE, "", 0.92)):
            message = f"{key} goes to SGLang unchecked, and stops the engine if SGLang has no such argument."
            yield note(cfg.engine, key, message, "See SGLang's server arguments.")
            continue
        yield error(cfg.engine, key, f"SGLang has no argument {key}, so the engine fails at start.", fix)


@RULES("sglang_omni/config/schema.py, EngineArgs and StageConfig")
def two_budgets(cfg: SglangConfig) -> Findings:
    engine = cfg.engine_stage.section("engine")
    pairs = [(engine, "kv_cache_bytes", STATIC), (engine, "kv_cache_bytes", "max_total_tokens")]
    for section, key, other in pairs + [(stage, "total_reserve_bytes", FRACTION) for stage in cfg.stages.values()]:
        if section.get(key) and section.get(other):
            message = f"{key} and {other} are both in effect, {REFUSED}."
            yield error(section, key, message, "Set one of them to null: it may be a default of the class.")
    if (engine.get("kv_cache_bytes") or 0) > (cfg.engine_stage.get("total_reserve_bytes") or float("inf")):
        yield error(engine, "kv_cache_bytes", f"kv_cache_bytes is over total_reserve_bytes, {REFUSED}.", "Lower it.")
