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
    "latency": (16, CHUNK, "A small batch keeps each step short."),
    "throughput": (64, 16, "A step reads the weights once, however many streams share it."),
    "safe": (4, CHUNK, "The plain path uses a small batch."),
}
_FEW_GRAPHS = {"latency": 4, "throughput": 16}  # slots on a chip that cannot hold a graph for each batch size


def tree(plan: Plan) -> dict[str, Any]:
    family, profile = plan.hardware.chip.family, plan.overrides.profile
    dtype = plan.overrides.dtype or family.dtypes[0]
    most, chunk, why = _PROFILES[profile]
    if not family.many_graphs and profile in _FEW_GRAPHS:
        most, why = _FEW_GRAPHS[profile], "This chip holds few graphs, or none."
    engine = {"chunk_frames": Choice(chunk, "A step makes this many frames. A stream's chunks double from 1 to this.")}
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
