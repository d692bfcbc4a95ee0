"""What our own pipeline needs, refuses or does not read."""

from typing import Any

from npu_tts.config.document import Section, shown
from npu_tts.config.findings import error, warning
from npu_tts.config.omni import legacy, options, ours, schema
from npu_tts.config.omni.case import Case
from npu_tts.config.omni.flags import COMMAND_LINE
from npu_tts.config.omni.rules.base import Faults, meant, rule
from npu_tts.config.stock_pipelines import RUNTIME_CONFIG, STARTUP_LORA
from npu_tts.options import OPTIONS, mismatch
from npu_tts.platform.releases import WITH_OUR_PIPELINE, spell

_RUNNER, _ENGINE = "npu_tts/serving/startup.py", "npu_tts/engine/engine.py"
_NEEDED = {"worker_cls": ours.WORKER, "async_scheduling": False, "enable_prefix_caching": False}
LIMITS = {
    option.server_key: option.kind
    for option in OPTIONS.values()
    if isinstance(option.kind, range) and option.server_key
}
_MORE_CARDS = (
    "Remove it: the whole model runs on one card. To use more cards, serve a copy on each, with NPU_TTS_DEVICES=0-7 "
    "or `npu-tts serve --devices 0-7`."
)
_USE_LORA = """To merge one adapter at load, give --hf-overrides '{"lora": "PATH"}'."""
# The way to what a user of that setting is after.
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
        "The KV cache is max_num_seqs times max_model_len.",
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
    """Whether a setting asks for something. To switch off what we lack, or to make a group of one, does not."""
    if str(key).startswith(("disable_", "skip_")) or value == "auto":
        return False
    if key == "temperature":  # zero is a choice
        return value is not None
    return bool(value) and value != _NEUTRAL.get(key, 1 if str(key).endswith("parallel_size") else None)


def _stage(case: Case) -> list[Section]:
    return [case.stages[0]] if case.served_by_ours and 0 in case.stages else []


@rule("npu_tts/platform/releases.py")
def our_release(case: Case) -> Faults:
    if case.ours and case.release not in WITH_OUR_PIPELINE:
        message = f"pipeline {case.top['pipeline']} needs vLLM-Omni {spell(WITH_OUR_PIPELINE)}, so the start fails."
        yield error(case.top, "pipeline", message, "Write a file for this release with `npu-tts config resolve`.")


@rule(_RUNNER)
def our_settings(case: Case) -> Faults:
    for stage in [case.stages[0]] if case.ours else ():
        for key, value in _NEEDED.items():
            if stage.get(key) != value:
                message = f"{key} is not {shown(value)}, so our pipeline cannot start."
                yield error(stage, key, message, f"Set {key}: {shown(value)} on stage 0.")
        if "quantization" in stage:
            message = "quantization is not supported by our pipeline, so it cannot start."
            yield error(stage, "quantization", message, f"Remove it. {_INSTEAD['quantization']}")
    for stage in _stage(case):
        nested = stage.get("parallel_config")
        for section in (stage, nested) if isinstance(nested, Section) else (stage,):
            for axis in ("tensor", "pipeline", "data"):
                if section.get(key := f"{axis}_parallel_size", 1) != 1:
                    message = f"{key} is {shown(section[key])}, and our pipeline has no {axis} parallelism."
                    yield error(section, key, message, _MORE_CARDS)


@rule(_ENGINE)
def our_limits(case: Case) -> Faults:
    for stage in _stage(case):
        overrides = stage.section("hf_overrides")
        sizes = stage.without("max_model_len") if stage.get("max_model_len") == -1 else stage  # vLLM then picks it
        for section, kinds in ((sizes, LIMITS), (overrides, options.of(case.port))):
            for key, value in section.pick(kinds).items():
                judged = key != options.LORA and value is not None and "${" not in str(value)
                if judged and (wanted := mismatch(kinds[key], value)):
                    message = f"{key} is {shown(value)}, so our pipeline cannot start."
                    yield error(section, key, message, f"Make it {wanted}.")


@rule(_RUNNER)
def our_options(case: Case) -> Faults:
    if case.port is None or case.port.options is None or case.kind is None:
        return
    known = options.of(case.port)
    listed = f"{case.port.title} takes: {', '.join(sorted(known))}."
    for overrides in (stage.section("hf_overrides") for stage in _stage(case)):
        read = *known, options.LORA, RUNTIME_CONFIG, *{"custom_voice_dir"} & set(case.kind.stage_keys)
        for key in overrides.without(*read):
            fix = f"{meant(key, known)} {listed}"
            if key is False:
                fix = 'YAML reads off as false. Write "off", in quotes.'
            elif (name := OPTIONS[key].server_key if key in OPTIONS else key) in schema.READ_BY_OURS:
                fix = f"Set {name} on the stage itself, or by its own flag."
            elif "lora" in str(key).lower() and options.LORA in known:
                fix = f"Did you mean {options.LORA}?"
            yield error(overrides, key, f"{key} under hf_overrides is no start-up option of our pipeline.", fix)
        runtime = options.runtime_config(overrides)
        for key in runtime.keys() - {STARTUP_LORA}:
            if _asks(key, runtime[key]):
                fix = meant(key, [STARTUP_LORA], "Remove it, or serve the stock pipeline, with NPU_TTS_PROFILE=safe.")
                yield error(runtime, key, f"{key} is not read: of {RUNTIME_CONFIG}, we take only {STARTUP_LORA}.", fix)


@rule(_RUNNER)
def our_unread(case: Case) -> Faults:
    if case.kind is None or case.port is None:
        return
    for stage in _stage(case):
        read = *schema.READ_BY_OURS, *case.kind.stage_keys
        sampling, ascend = stage.section("default_sampling_params"), stage.section("additional_config")
        unread_sampling = sampling.without(*case.port.sampling, "seed", "max_tokens", "detokenize")
        for section in (
            stage.pick((*schema.STAGE_KEYS, *schema.WIRING, *legacy.TOPOLOGY_KEYS)).without(
                *read, "default_sampling_params"
            ),
            Section.of(case.flags.others, COMMAND_LINE).without(*read),
            case.top.pick(("session_mode", "duplex_session", "weight_transfer_config")),
            case.deployment.merged.pick(("connectors", "edges")),
            unread_sampling,
            ascend.without("enable_cpu_binding"),
        ):
            for key in (key for key, value in section.items() if _asks(key, value)):
                instead = _USE_LORA if "lora" in str(key) else _INSTEAD.get(key, "")
                fix = f"Remove it. {instead}".strip()
                if section is unread_sampling:
                    taken = [*case.port.sampling, "seed"]
                    fix = f"{meant(key, taken)} {case.port.title} takes: {', '.join(taken)}."
                yield error(section, key, f"{key} is not supported by our pipeline, which would ignore it.", fix)
        if sampling.get("max_tokens", 2**63) < stage.get("max_model_len", 0):
            message = "max_tokens does nothing on our pipeline: max_model_len bounds the speech."
            yield warning(sampling, "max_tokens", message, "Remove it. A request can give max_new_tokens.")
