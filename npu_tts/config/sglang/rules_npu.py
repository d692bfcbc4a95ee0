"""Rules for what an Ascend chip lacks, and for keys that do nothing there."""

from collections.abc import Iterator
from typing import Any

from npu_tts.config.document import Section, shown
from npu_tts.config.findings import Findings, error, note, warning
from npu_tts.config.sglang import models
from npu_tts.config.sglang.effective import RELEASE, RULES, SglangConfig, valid
from npu_tts.config.sglang.loader import REFUSED
from npu_tts.config.sglang.memory import STATIC
from npu_tts.config.sglang.schema import COUNT
from npu_tts.platform import chips

_NPU_CODE = (models.QWEN3, models.HIGGS, models.S2_PRO)  # the models whose code has a branch for an NPU
TRY_IT = "Send a request on the card, and listen to it."
_DTYPE_KEYS = ("dtype", "compute_dtype", "precision")
_FP8_SOURCE = "https://github.com/vllm-project/vllm-ascend/issues/1526; sglang_omni/models/zonos2/engine_builder.py"
# By model: the stage, its group, the key, and the value that is used whatever the file says.
_FIXED: dict[models.Model, list[tuple[str, str, str, Any]]] = {
    models.VOXTRAL: [("tts_generation", "factory", "max_new_tokens", 4096)],
    models.S2_PRO: [("tts_engine", "factory", "top_k", 30), ("tts_engine", "engine", "cuda_graph_max_bs", 16)],
    models.HIGGS: [
        ("vocoder", "factory", "compile_decode", False),
        ("tts_engine", "engine", "disable_overlap_schedule", True),
    ],
    models.DOTS: [
        ("latent_engine", "engine", "disable_radix_cache", True),
        ("latent_engine", "engine", "chunked_prefill_size", 0),
    ],
    models.ZONOS2: [("tts_engine", "engine", "chunked_prefill_size", 0)],
}


def unproven(model: models.Model | None) -> str:
    if model is None:
        return "A clean config does not prove that a model runs on Ascend."
    code = "has NPU code for it, which we have not run" if model in _NPU_CODE else "has no NPU code for it"
    return f"A clean config does not prove that {model.name} runs on Ascend: sglang-omni {RELEASE} {code}."


@RULES("https://github.com/sgl-project/sglang-omni/issues/1597")
def not_proof(cfg: SglangConfig) -> Findings:
    yield note(cfg.top, "config_cls", unproven(cfg.model), TRY_IT)


@RULES("https://github.com/vllm-project/vllm-omni/pull/6685")
def unknown_chip(cfg: SglangConfig) -> Findings:
    if cfg.chip.family is chips.UNKNOWN:
        message = f"{cfg.chip.name} is not a chip that we know, so lint cannot check its dtypes and graphs."
        yield note(cfg.top, "config_cls", message, "Start from the safe profile.")


@RULES(_FP8_SOURCE)
def no_fp8(cfg: SglangConfig) -> Findings:
    family = cfg.chip.family
    report, lacks = (error, "has no fp8") if family is not chips.UNKNOWN else (warning, "may have no fp8")
    if family.fp8:
        report, lacks = warning, "has fp8 that sglang-omni has not tried"
    fails = "fails" if report is error else "may fail"
    if cfg.model is models.ZONOS2 and cfg.factory.get("fp8", True):
        state = "fp8 is on" if "fp8" in cfg.factory else "fp8 is on by default for ZONOS2"
        message = (
            f"{state}, and {cfg.chip.name} {lacks}. sglang-omni does not check that on an NPU, so the engine {fails}."
        )
        fix = f"Set fp8: false under tts_engine.factory, and raise {STATIC} there for the bf16 weights."
        yield report(cfg.factory, "fp8", message, fix)
    for key in "quantization", "kv_cache_dtype", "dtype":
        if "fp8" in str(cfg.engine.get(key)).lower() or "float8" in str(cfg.engine.get(key)):
            message = f"{key} is {shown(cfg.engine[key])}, and {cfg.chip.name} {lacks}, so the engine {fails}."
            yield report(cfg.engine, key, message, "Remove it.")


def _dtypes(cfg: SglangConfig) -> Iterator[tuple[str, Section, str]]:
    """Every key that gives a stage on a card its dtype. Each is bfloat16 unless it is set."""
    for name in (name for name in cfg.stages if cfg.devices(name)):
        keys = [key for key in _DTYPE_KEYS if key in cfg.pipeline.takes(name)]
        if name == cfg.model.engine and (cfg.engine.get("dtype") or not keys):
            yield name, cfg.engine, "dtype"
        else:
            yield from ((name, cfg.stages[name]["factory"], key) for key in keys)


@RULES("https://github.com/vllm-project/vllm-omni/pull/4283")
def no_bfloat16(cfg: SglangConfig) -> Findings:
    if "bfloat16" in cfg.chip.family.dtypes:
        return
    for name, section, key in _dtypes(cfg):
        if section.get(key) in (None, "bfloat16", "bf16", "auto"):
            message = f"{key} is bfloat16 on {name}, which {cfg.chip.name} lacks, so the stage fails."
            fix = "Set it to float16." if cfg.model is models.QWEN3 else "Use another chip: float16 is untried."
            yield error(section, key, message, fix)


@RULES("sglang_omni/utils/device.py, resolve_device_spec")
def wrong_device(cfg: SglangConfig) -> Findings:
    for section in cfg.engine, *(stage["factory"] for stage in cfg.stages.values()):
        device = section.get("device")
        if device is not None and str(device).strip().lower() not in ("npu", "cpu"):
            message = f"device is {shown(device)}, and must be npu or cpu, {REFUSED}."
            yield error(section, "device", message, "Remove it. The stage's gpu gives the number.")


@RULES("sglang_omni/mps/runtime.py, pipeline/weight_share.py, models/qwen3_tts/stages.py")
def cuda_only(cfg: SglangConfig) -> Findings:
    for key, needs in ("mps", "NVIDIA's MPS"), ("weight_share", "CUDA IPC"):
        if cfg.top.get(key) == "on":
            yield error(cfg.top, key, f"{key} needs {needs}, so the server fails at start.", "Remove it.")
    for factory in (stage["factory"] for stage in cfg.stages.values()):
        if cfg.model is models.QWEN3 and str(factory.get("attn_implementation")).startswith("flash_attention"):
            message = f"attn_implementation is FlashAttention, which an NPU lacks, {REFUSED}."
            yield error(factory, "attn_implementation", message, "Use sdpa, or remove it.")


@RULES("sglang_omni/models/*/engine_builder.py and stages.py; sglang 0.5.22, hardware_backend/npu/utils.py")
def dropped_key(cfg: SglangConfig) -> Findings:
    fixed = [*_FIXED.get(cfg.model, []), (cfg.model.engine, "engine", "attention_backend", "ascend")]
    for stage, group, key, value in fixed:
        section = cfg.stages[stage].section(group)
        if section.get(key) not in (None, value):
            message = f"{key} does nothing for {cfg.model.name} on an NPU: {shown(value)} is always used."
            in_request = key in ("max_new_tokens", "top_k")
            yield warning(section, key, message, "Send it with each request instead." if in_request else "Remove it.")
    for key in STATIC, "max_running_requests", "cuda_graph_max_bs":
        ours, theirs = cfg.factory.get(key), cfg.engine.get(key)
        if key in cfg.pipeline.takes(cfg.model.engine) and ours and theirs and ours != theirs:
            yield warning(cfg.factory, key, f"{key} does nothing here: the one under engine wins.", "Keep one.")
    if cfg.factory.get("server_args_overrides") and cfg.passed_is_replaced:
        message = "server_args_overrides does nothing: the engine block replaces all of it."
        yield warning(cfg.factory, "server_args_overrides", message, "Move its keys under engine.")


@RULES("sglang_omni/scheduling/generation_batch_policy.py")
def graphs_miss_batch(cfg: SglangConfig) -> Findings:
    key, off = "cuda_graph_max_bs", cfg.engine.get("disable_cuda_graph")
    largest = cfg.model.graph_batch or cfg.streams
    if cfg.model is not models.S2_PRO:
        largest = valid(cfg.setting(key), key, COUNT, largest)
    if largest < cfg.streams and not (cfg.model is models.DOTS if off is None else off):
        blamed = "max_running_requests" if cfg.setting("max_running_requests").get("max_running_requests") else key
        message = f"max_running_requests is {cfg.streams} and {key} only {largest}, {REFUSED}."
        fix = "Use replicas: S2-Pro's graphs stop at 16." if cfg.model is models.S2_PRO else "Make them equal."
        yield error(cfg.setting(blamed), blamed, message, fix)
