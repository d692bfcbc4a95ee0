"""The config of our own pipeline: one stage that runs the npu-tts engine."""

from typing import Any

from npu_tts.config.omni import memory
from npu_tts.config.omni.plan import Plan
from npu_tts.config.resolution import Why
from npu_tts.platform import chips

WORKER = "npu_tts.serving.worker.Worker"
CHUNK = 8
FIXED = {
    "worker_cls": Why(WORKER, "Runs the engine, several frames for each step of the scheduler."),
    "enforce_eager": Why(True, "Switches off vLLM's graphs, not ours: torch-npu refuses a replay in a capture."),
    "async_scheduling": Why(False, "The engine overlaps host and device by itself."),
    "enable_prefix_caching": Why(False, "The engine keeps its own KV cache."),
}
_PROFILES = {  # slots, frames in a step, and why
    "latency": (16, CHUNK, "A small batch keeps each step short."),
    "throughput": (64, 16, "A step reads the weights once, however many streams share it."),
    "safe": (4, CHUNK, "A small batch, for the plain path."),
}
_FEW_GRAPHS = {"latency": 4, "throughput": 16}  # slots on a chip that cannot hold a graph for each batch size


def tree(plan: Plan) -> dict[str, Any]:
    family, profile = plan.hardware.chip.family, plan.overrides.profile
    dtype = plan.overrides.dtype or family.dtypes[0]
    most, chunk, why = _PROFILES[profile]
    if family not in chips.MANY_GRAPHS and profile in _FEW_GRAPHS:
        most, why = _FEW_GRAPHS[profile], "This chip holds few graphs, or none."
    engine = {"chunk_frames": Why(chunk, "Frames in a step. A stream's chunks double from 1 to this, leaving no gap.")}
    if profile == "safe" or family.plain:
        engine |= {"graphs": Why(False, "The plain path: no graphs."), "fused": Why(False, "No fused operators.")}
    (stage,) = plan.sizes(most, why, lambda slots: memory.ours(plan.model, dtype, slots, plan.overrides.length, chunk))
    stage |= {
        "max_model_len": plan.length(),
        "max_num_batched_tokens": plan.overrides.length,
        **FIXED,
        "hf_overrides": engine,
    }
    if sampling := plan.model.port.sampling:
        stage["default_sampling_params"] = Why(dict(sampling), "The makers' defaults, with no fixed seed.")
    return {
        "pipeline": Why(plan.model.kind.ours, "One stage, on the npu-tts engine."),
        "async_chunk": Why(False, "A hand-over between stages. This pipeline streams without it."),
        "dtype": Why(dtype, "The checkpoint's own." if dtype == "bfloat16" else f"One that {family.name} chips run."),
        "stages": [stage],
    }
