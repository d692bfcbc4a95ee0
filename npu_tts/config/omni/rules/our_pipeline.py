"""Rules for the settings that our own pipeline needs, refuses or does not read."""

from typing import Any

from npu_tts.config.document import Section, shown
from npu_tts.config.findings import Findings, did_you_mean, error, warning
from npu_tts.config.omni import legacy, options, ours, schema
from npu_tts.config.omni.effective import EffectiveConfig
from npu_tts.config.omni.flags import COMMAND_LINE
from npu_tts.config.omni.rules.base import rule
from npu_tts.config.stock_pipelines import RUNTIME_CONFIG, STARTUP_LORA
from npu_tts.options import OPTIONS, mismatch
from npu_tts.platform.releases import WITH_OUR_PIPELINE, spell

_RUNNER, _ENGINE = "npu_tts/serving/startup.py", "npu_tts/options.py"
_NEEDED = {"worker_cls": ours.WORKER, "async_scheduling": False, "enable_prefix_caching": False}
_LIMITS = {each.server_key: each.kind for each in OPTIONS.values() if each.server_key and type(each.kind) is range}
_MORE_CARDS = (
    "Remove it: the whole model runs on one card. To use more cards, serve a copy on each, with NPU_TTS_DEVICES=0-7 "
    "or `npu-tts serve --devices 0-7`."
)
_USE_LORA = """To merge one adapter at load, give --hf-overrides '{"lora": "PATH"}'."""
# For a setting that we refuse: how to get the same effect on our pipeline.
_INSTEAD = {
    "quantization": "For int8 weights, set int8: true under hf_overrides.",
    "load_format": "The weights' format is found from the checkpoint's files.",
    "download_dir": "Set HF_HUB_CACHE to choose the folder.",
    "hf_token": "Set HF_TOKEN.",
    "seed": "Set seed under default_sampling_params, or in a request.",
    "compilation_config": "The engine captures its own graphs, unless hf_overrides has graphs: false.",
    "enable_sleep_mode": "The engine cannot sleep: stop the server to free its card.",
    **dict.fromkeys(
        ("kv_cache_memory_bytes", "num_gpu_blocks_override", "block_size"),
        "Set cache_positions under hf_overrides, or let gpu_memory_utilization size the KV cache.",
    ),
    **dict.fromkeys(
        ("generation_config", "override_generation_config", "default_sampling_params"),
        "Set default_sampling_params on stage 0, in a file or with --stage-overrides.",
    ),
}
# Besides nothing, zero, false and "auto", these values ask for what our pipeline does anyway.
_NEUTRAL = {"top_p": 1, "top_k": -1, "repetition_penalty": 1, "n": 1, "generation_config": "vllm", "nnodes": 1}
_NEUTRAL |= {"session_mode": "turn", "stream_interval": 1, "final_output": True}


def _asks(key: Any, value: Any) -> bool:
    """Whether a setting asks for a feature. A value that switches a feature off, or a parallel size of 1, does not."""
    if str(key).startswith(("disable_", "skip_")) or value == "auto":
        return False
    if key == "temperature":  # zero is a choice
        return value is not None
    return bool(value) and value != _NEUTRAL.get(key, 1 if str(key).endswith("parallel_size") else None)


def _stage(cfg: EffectiveConfig) -> list[Section]:
    return [cfg.stages[0]] if cfg.served_by_ours and 0 in cfg.stages else []


@rule("npu_tts/platform/releases.py")
def our_release(cfg: EffectiveConfig) -> Findings:
    if cfg.ours and cfg.release not in WITH_OUR_PIPELINE:
        message = f"pipeline {cfg.top['pipeline']} needs vLLM-Omni {spell(WITH_OUR_PIPELINE)}, so the start fails."
        yield error(cfg.top, "pipeline", message, "Write a file for this release with `npu-tts config resolve`.")


@rule(_RUNNER)
def our_settings(cfg: EffectiveConfig) -> Findings:
    for stage in [cfg.stages[0]] if cfg.ours else ():
        for key, value in _NEEDED.items():
            if stage.get(key) != value:
                message = f"{key} is not {shown(value)}, so our pipeline cannot start."
                yield error(stage, key, message, f"Set {key}: {shown(value)} on stage 0.")
        if "quantization" in stage:
            message = "quantization is not supported by our pipeline, so it cannot start."
            yield error(stage, "quantization", message, f"Remove it. {_INSTEAD['quantization']}")
    for stage in _stage(cfg):
        nested = stage.get("parallel_config")
        for section in (stage, nested) if isinstance(nested, Section) else (stage,):
            for axis in ("tensor", "pipeline", "data"):
                if section.get(key := f"{axis}_parallel_size", 1) != 1:
                    message = f"{key} is {shown(section[key])}, and our pipeline has no {axis} parallelism."
                    yield error(section, key, message, _MORE_CARDS)


@rule(_ENGINE)
def our_limits(cfg: EffectiveConfig) -> Findings:
    for stage in _stage(cfg):
        overrides = stage.section("hf_overrides")
        sizes = stage.without("max_model_len") if stage.get("max_model_len") == -1 else stage  # vLLM then picks it
        for section, kinds in ((sizes, _LIMITS), (overrides, options.of(cfg.port))):
            for key, value in section.pick(kinds).items():
                linted = key != options.LORA and value is not None and "${" not in str(value)
                if linted and (wanted := mismatch(kinds[key], value)):
                    message = f"{key} is {shown(value)}, so our pipeline cannot start."
                    yield error(section, key, message, f"Make it {wanted}.")


@rule(_RUNNER)
def our_options(cfg: EffectiveConfig) -> Findings:
    if cfg.port is None or cfg.port.options is None or cfg.kind is None:
        return
    known = options.of(cfg.port)
    listed = f"{cfg.port.title} takes: {', '.join(sorted(known))}."
    for overrides in (stage.section("hf_overrides") for stage in _stage(cfg)):
        read = *known, options.LORA, RUNTIME_CONFIG, *{"custom_voice_dir"} & set(cfg.kind.stage_keys)
        for key in overrides.without(*read):
            fix = f"{did_you_mean(key, known)} {listed}"
            if key is False:
                fix = 'YAML reads off as false. Write "off", in quotes.'
            elif (name := OPTIONS[key].server_key if key in OPTIONS else key) in schema.READ_BY_OURS:
                fix = f"Set {name} on the stage itself, or by its own flag."
            elif "lora" in str(key).lower() and options.LORA in known:
                fix = f"Did you mean {options.LORA}?"
            yield error(overrides, key, f"{key} under hf_overrides is not a start-up option of our pipeline.", fix)
        runtime = options.runtime_config(overrides)
        for key in runtime.keys() - {STARTUP_LORA}:
            if _asks(key, runtime[key]):
                fix = did_you_mean(
                    key, [STARTUP_LORA], "Remove it, or serve the stock pipeline, with NPU_TTS_PROFILE=safe."
                )
                yield error(runtime, key, f"{key} is not read. Our pipeline reads only {STARTUP_LORA} there.", fix)


@rule(_RUNNER)
def our_unread(cfg: EffectiveConfig) -> Findings:
    if cfg.kind is None or cfg.port is None:
        return
    for stage in _stage(cfg):
        read = *schema.READ_BY_OURS, *cfg.kind.stage_keys
        sampling, ascend = stage.section("default_sampling_params"), stage.section("additional_config")
        unread_sampling = sampling.without(*cfg.port.sampling, "seed", "max_tokens", "detokenize")
        known = stage.pick((*schema.STAGE_KEYS, *schema.WIRING, *legacy.TOPOLOGY_KEYS))
        for section in (
            known.without(*read, "default_sampling_params"),
            Section.of(cfg.flags.others, COMMAND_LINE).without(*read),
            cfg.top.pick(("session_mode", "duplex_session", "weight_transfer_config")),
            cfg.deployment.merged.pick(("connectors", "edges")),
            unread_sampling,
            ascend.without("enable_cpu_binding"),
        ):
            for key in (key for key, value in section.items() if _asks(key, value)):
                instead = _USE_LORA if "lora" in str(key) else _INSTEAD.get(key, "")
                fix = f"Remove it. {instead}".strip()
                if section is unread_sampling:
                    taken = [*cfg.port.sampling, "seed"]
                    fix = f"{did_you_mean(key, taken)} {cfg.port.title} takes: {', '.join(taken)}."
                yield error(section, key, f"{key} is not supported by our pipeline, which would ignore it.", fix)
        if sampling.get("max_tokens", 2**63) < stage.get("max_model_len", 0):
            message = "max_tokens does nothing on our pipeline: max_model_len bounds the speech."
            yield warning(sampling, "max_tokens", message, "Remove it. A request can give max_new_tokens.")
