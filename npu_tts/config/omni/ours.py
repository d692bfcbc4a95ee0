"""The config of our own pipeline: one stage that runs the npu-tts engine."""

from typing import Any

from npu_tts.config.omni import memory
from npu_tts.config.omni.plan import Plan
from npu_tts.config.resolution import Choice

WORKER = "npu_tts.serving.worker.Worker"
CHUNK = 8
FIXED = {
    "worker_cls": Choice(WORKER, "This worker runs the engine for several frames in each step of the scheduler."),
    "enforce_eager": Choice(True, "This switches off only vLLM's graphs, because ours cannot replay inside them."),
    "async_scheduling": Choice(False, "The engine overlaps host and device by itself."),
    "enable_prefix_caching": Choice(False, "The engine keeps its own KV cache."),
}
_PROFILES = {  # the slots, the frames in a step, and the reason
    "latency": (256, CHUNK, "At most this many requests run at once. The engine admits those that stay real time."),
    "throughput": (256, 16, "A step reads the weights once, however many streams share it."),
    "safe": (4, CHUNK, "The plain path uses a small batch."),
}
# The most slots, by the chip's fused operators. More would only lengthen the start, as the chip could not serve them.
_SLOWER_CHIPS = {"reduced": {"latency": 64, "throughput": 64}, "none": {"latency": 4, "throughput": 16}}
_DRY_RUN_SLOTS = 16


def tree(plan: Plan) -> dict[str, Any]:
    family, profile = plan.hardware.chip.family, plan.overrides.profile
    dtype = plan.overrides.dtype or family.dtypes[0]
    most, chunk, why = _PROFILES[profile]
    if fewer := _SLOWER_CHIPS.get(family.operators, {}).get(profile):
        most, why = fewer, "This chip is too slow for more."
    if plan.hardware.simulated and most > _DRY_RUN_SLOTS:
        most, why = _DRY_RUN_SLOTS, f"The dry run warms each batch size up on the CPU. A card gets up to {most}."
    engine = {"chunk_frames": Choice(chunk, "A step makes at most this many frames. A stream begins with fewer.")}
    if profile == "safe" or family.plain:
        engine |= dict.fromkeys(
            ("graphs", "fused"), Choice(False, "The plain path has no graphs and no fused operators.")
        )
    (stage,) = plan.sizes(most, why, lambda slots: memory.ours(plan.model, dtype, slots, plan.overrides.length, chunk))
    stage |= {
        "max_model_len": plan.length(),
        "max_num_batched_tokens": plan.overrides.length,
        **FIXED,
        "hf_overrides": engine,
    }
    if sampling := plan.model.port.sampling:
        stage["default_sampling_params"] = Choice(dict(sampling), "These are the model's defaults, with no fixed seed.")
    return {
        "pipeline": Choice(plan.model.kind.ours, "This pipeline has one stage, which runs the npu-tts engine."),
        "async_chunk": Choice(False, "This key passes chunks between stages. Our pipeline streams without it."),
        "dtype": Choice(dtype, "The checkpoint uses it." if dtype == "bfloat16" else f"{family.name} chips run it."),
        "stages": [stage],
    }
