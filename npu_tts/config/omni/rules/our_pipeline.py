"""What our own pipeline needs, refuses or does not read."""

from npu_tts.config.document import shown
from npu_tts.config.findings import error, warning
from npu_tts.config.omni import ours
from npu_tts.config.omni.case import Case
from npu_tts.config.omni.rules.base import Faults, rule
from npu_tts.platform.releases import WITH_OUR_PIPELINE, spell

_RUNNER, _ENGINE = "npu_tts/serving/runner.py", "npu_tts/engine/engine.py"
_NEEDED = {"worker_cls": ours.WORKER, "async_scheduling": False, "enable_prefix_caching": False}
# With the values that mean "off".
REFUSED = {"quantization": None, "tensor_parallel_size": 1, "pipeline_parallel_size": 1, "data_parallel_size": 1}
UNREAD = "compilation_config", "kv_cache_memory_bytes", "kv_cache_dtype", "silence_ban_frames"
LIMITS = {"max_num_seqs": 256, "max_model_len": 32768, "chunk_frames": 32}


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
        for key, off in REFUSED.items():
            if stage.get(key, off) != off:
                fix = "Remove it." if off is None else "Remove it. For more cards, use num_replicas."
                yield error(stage, key, f"{key} is not supported by our pipeline, so it cannot start.", fix)


@rule(_ENGINE)
def our_limits(case: Case) -> Faults:
    for section in (case.stages[0], case.stages[0].section("hf_overrides")) if case.ours else ():
        for key in section.pick(LIMITS):
            if section[key] != -1 and (type(section[key]) is not int or section[key] not in range(1, LIMITS[key] + 1)):
                message = f"{key} is {shown(section[key])}, so our pipeline cannot start."
                yield error(section, key, message, f"Make it a whole number from 1 to {LIMITS[key]}.")


@rule(_RUNNER)
def our_unread(case: Case) -> Faults:
    for stage in [case.stages[0]] if case.ours else ():
        for key in stage.pick(UNREAD):
            yield warning(stage, key, f"{key} does nothing on our pipeline.", "Remove it.")
        sampling = stage.section("default_sampling_params")
        if sampling.get("max_tokens", 2**63) < stage.get("max_model_len", 0):
            message = "max_tokens does nothing on our pipeline: max_model_len bounds the speech."
            yield warning(sampling, "max_tokens", message, "Remove it. A request can give max_new_tokens.")
