"""The wiring of the stages, which a `stage_args` file must state. Later releases keep it in their code."""

from typing import Any

from npu_tts.config import stock_pipelines
from npu_tts.config.omni import schema
from npu_tts.config.resolution import Choice

_SCHEDULERS = "vllm_omni.core.sched"
_PROCESSORS = "vllm_omni.model_executor.stage_input_processors"
_FIRST = {
    "worker_type": "ar",
    "scheduler_cls": f"{_SCHEDULERS}.omni_ar_scheduler.OmniARScheduler",
    "engine_output_type": "latent",
}
_SECOND = {
    "worker_type": "generation",
    "scheduler_cls": f"{_SCHEDULERS}.omni_generation_scheduler.OmniGenerationScheduler",
    "engine_output_type": "audio",
}
_QWEN_CHUNKS = f"{_PROCESSORS}.qwen3_tts.talker2code2wav_async_chunk"
ENGINE_ARGS: dict[stock_pipelines.ModelKind, tuple[dict[str, Any], ...]] = {
    stock_pipelines.QWEN3_TTS: (
        _FIRST | {"model_stage": "qwen3_tts", "custom_process_next_stage_input_func": _QWEN_CHUNKS},
        _SECOND | {"model_stage": "code2wav"},
    ),
    stock_pipelines.VOXCPM: (_FIRST | {"model_stage": "latent_generator"}, _SECOND | {"model_stage": "vae"}),
}
TOPOLOGY_KEYS = frozenset({"model_arch", *ENGINE_ARGS[stock_pipelines.QWEN3_TTS][0]})
SAMPLING: dict[stock_pipelines.ModelKind, tuple[dict[str, Any], ...]] = {
    stock_pipelines.QWEN3_TTS: ({"detokenize": False, "stop_token_ids": [2150]}, {"detokenize": True}),
    stock_pipelines.VOXCPM: ({"detokenize": False}, {"detokenize": True}),
}


def _stage(stage: dict[str, Any], kind: stock_pipelines.ModelKind, release: int) -> dict[str, Any]:
    number, architecture = stage["stage_id"], kind.architectures[stage["stage_id"]]
    runtime = {key: stage[key] for key in schema.PLACEMENT if key in stage}
    engine = {"model_arch": architecture, **ENGINE_ARGS[kind][number], "distributed_executor_backend": "mp"}
    engine |= {key: value for key, value in stage.items() if key not in ("stage_id", *runtime, *schema.WIRING)}
    if release < 18:
        runtime["max_batch_size"] = engine.pop("max_num_seqs")
        engine["hf_overrides"] = Choice({"architectures": [architecture]}, "This follows upstream's file.")
    entry = {"stage_id": number, "stage_type": "llm", "runtime": runtime, "engine_args": engine}
    entry |= {key: stage[key] for key in schema.WIRING if key in stage}
    entry["default_sampling_params"] = entry["default_sampling_params"] | SAMPLING[kind][number]
    if number == 0:
        return entry | {"is_comprehension": True}
    if kind is stock_pipelines.VOXCPM:
        entry["custom_process_input_func"] = f"{_PROCESSORS}.voxcpm.latent2vae"
    return entry | {"engine_input_source": [0], "final_output": True, "final_output_type": "audio"}


def from_deploy(tree: dict[str, Any], kind: stock_pipelines.ModelKind, release: int) -> dict[str, Any]:
    """Convert a config that we wrote for the stock stages to the older `stage_args` schema."""
    shared = {key: tree[key] for key in schema.PIPELINE_WIDE if key in tree}
    stages = [_stage(shared | stage, kind, release) for stage in tree["stages"]]
    runtime = {
        "enabled": True,
        "defaults": {"window_size": -1, "max_inflight": 1},
        "connectors": tree.get("connectors", {}),
        "edges": [{"from": 0, "to": 1, "window_size": -1}],
    }
    return {"async_chunk": tree["async_chunk"], "stage_args": stages, "runtime": runtime}
