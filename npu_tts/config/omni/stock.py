"""Configs for upstream's own stages, with the settings that each release needs on an NPU."""

import math
from collections.abc import Callable
from typing import Any

from npu_tts.config import stock_pipelines
from npu_tts.config.omni import chunks, memory
from npu_tts.config.omni.plan import Plan
from npu_tts.config.resolution import Choice
from npu_tts.platform.releases import since

GRAPHED_TALKER = since(24)
SAFE_RAMP = since(28)  # 0.26 has ramps too, but their short chunks crash its fused RoPE
CODES_PER_FRAME = 16
CONNECTOR = "codes"


def _sizes(plan: Plan, dtype: str, usual: int, most: int) -> list[dict[str, Any]]:
    slots = most if plan.overrides.profile == "throughput" else usual
    why = f"Upstream's own files for this release use up to {most}." if slots > 1 else "Upstream's NPU file uses one."
    return plan.sizes(slots, why, lambda count: memory.stock(plan.model, dtype, count, plan.overrides.length))


def _shared(plan: Plan) -> tuple[str, dict[str, Any]]:
    chip = plan.hardware.chip
    no_bf16 = "bfloat16" not in chip.family.dtypes
    dtype = plan.overrides.dtype or ("float16" if no_bf16 else "bfloat16")
    why = f"{chip.name} has no bfloat16." if no_bf16 else "The stock stages expect the checkpoint's own dtype."
    return dtype, {
        "dtype": Choice(dtype, why),
        "trust_remote_code": True,
        "enable_prefix_caching": Choice(
            False, "A cached prefix has caused minutes of garbled speech, and saves little."
        ),
    }


def _chunks(release: int) -> dict[str, Any]:
    extra: dict[str, Any] = {
        "codec_streaming": True,
        "connector_get_sleep_s": 0.01,
        "connector_get_max_wait_first_chunk": 3000,
        "connector_get_max_wait": 300,
        "codec_chunk_frames": chunks.STEADY,
        "codec_left_context_frames": Choice(
            chunks.CONTEXT, "Less than the codec's window causes noise between chunks."
        ),
    }
    no_gap = f"playback has no gap up to an RTF of {chunks.PLANNED_RTF}."
    if release in SAFE_RAMP:
        extra["codec_chunk_ramp"] = Choice(chunks.ramp(), f"Chunks grow slowly enough that {no_gap}")
    elif release >= 22:
        first = math.ceil(chunks.STEADY * chunks.PLANNED_RTF)
        extra["initial_codec_chunk_frames"] = Choice(
            first, f"No ramp is safe in this release. With this size, {no_gap}"
        )
    return extra


def _talker_graphs(plan: Plan) -> dict[str, Any]:
    if plan.release not in GRAPHED_TALKER:
        return {"enforce_eager": Choice(True, "Before 0.24 the talker is eager on an NPU: with graphs, requests hang.")}
    if not plan.hardware.chip.family.many_graphs:
        return {"enforce_eager": Choice(True, "This chip may not hold a graph for each layer and batch size.")}
    mode = Choice("PIECEWISE", "A full graph would contain the code predictor's graph, and that fails or hangs.")
    return {"enforce_eager": False, "compilation_config": {"cudagraph_mode": mode}}


def _qwen3_tts(plan: Plan) -> dict[str, Any]:
    release, length = plan.release, plan.overrides.length
    dtype, shared = _shared(plan)
    usual, most = (1, 4) if release < 20 else (8, 10) if release < 26 else (16, 64)
    talker, vocoder = _sizes(plan, dtype, usual, most)
    if release in range(20, 22):
        vocoder["max_num_seqs"] = Choice(1, "This follows upstream's file.")
    sampling = {**plan.model.port.sampling, "max_tokens": length} | ({"min_tokens": 2} if release >= 26 else {})
    talker |= _talker_graphs(plan) | {
        "async_scheduling": release >= 20,
        "max_model_len": plan.length(),
        "max_num_batched_tokens": Choice(512, "Short prefill steps keep running streams going."),
        "output_connectors": {"to_stage_1": CONNECTOR},
        "default_sampling_params": sampling,
    }
    if release >= 20:
        talker["subtalker_sampling_params"] = {"do_sample": True, "temperature": 0.9, "top_k": 50, "top_p": 1.0}
    codes = CODES_PER_FRAME * max(length, 4096)
    vocoder |= {
        "enforce_eager": Choice(True, "A vocoder graph has corrupted audio on an NPU, and gained no speed."),
        "async_scheduling": release >= 20,
        "max_model_len": Choice(codes if release >= 20 else codes // 2, f"A frame has {CODES_PER_FRAME} codes."),
        "max_num_batched_tokens": codes if release >= 20 else 8192,
        "input_connectors": {"from_stage_0": CONNECTOR},
        "default_sampling_params": {"temperature": 0.0, "max_tokens": codes},
    }
    return {
        "async_chunk": Choice(True, "The vocoder starts before the talker ends."),
        **({"model_runner": Choice("v1", "v2 does not run on an NPU.")} if release >= 30 else {}),
        **shared,
        "connectors": {CONNECTOR: {"name": "SharedMemoryConnector", "extra": _chunks(release)}},
        "stages": [talker, vocoder],
    }


def _eager_stage(plan: Plan, overlapped: bool) -> dict[str, Any]:
    return {
        "enforce_eager": Choice(True, "Upstream has run this model on an NPU only in eager mode."),
        "async_scheduling": overlapped,
        "max_model_len": plan.length(),
        "max_num_batched_tokens": plan.overrides.length,
        "default_sampling_params": {"temperature": 0.0, "max_tokens": plan.overrides.length},
    }


def _voxcpm2(plan: Plan) -> dict[str, Any]:
    dtype, shared = _shared(plan)
    (stage,) = _sizes(plan, dtype, 4, 4 if plan.release < 22 else 8)
    cache = memory.stock(plan.model, dtype, stage["max_num_seqs"].value + 1, plan.overrides.length)[0].cache
    if plan.release >= 24:
        reason = "The flow solver and the VAE allocate outside vLLM's accounting, so the cache must not fill the share."
        stage["kv_cache_memory_bytes"] = Choice(int(2 * cache * memory.GIB), reason)
    return {"async_chunk": False, **shared, "stages": [stage | _eager_stage(plan, overlapped=True)]}


def _voxcpm(plan: Plan) -> dict[str, Any]:
    dtype, shared = _shared(plan)
    path = Choice(
        "${oc.env:VLLM_OMNI_VOXCPM_HF_CONFIG_PATH,}", "The checkpoint has no model_type, so stock needs this."
    )
    first, second = (s | _eager_stage(plan, False) | {"hf_config_path": path} for s in _sizes(plan, dtype, 1, 1))
    second |= {"dtype": "float32", "default_sampling_params": {"temperature": 0.0, "max_tokens": 1}}
    return {"async_chunk": False, **shared, "stages": [first, second]}


TREES: dict[stock_pipelines.ModelKind, Callable[[Plan], dict[str, Any]]] = {
    stock_pipelines.QWEN3_TTS: _qwen3_tts,
    stock_pipelines.VOXCPM: _voxcpm,
    stock_pipelines.VOXCPM2: _voxcpm2,
}
