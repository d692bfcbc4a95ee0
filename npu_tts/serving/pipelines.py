"""Registers one single-stage pipeline for each model family. A config's `pipeline:` key picks it."""

from vllm_omni.config.pipeline_registry import register_pipeline
from vllm_omni.config.stage_config import PipelineConfig, StageExecutionType, StagePipelineConfig
from vllm_omni.entrypoints.openai.tts_adapters import register_tts_adapter

from npu_tts.config import ports
from npu_tts.serving import ported, status, wire
from npu_tts.serving.adapter import EngineAdapter
from npu_tts.serving.qwen3_tts import Qwen3Adapter
from npu_tts.serving.voxcpm import VoxCPMAdapter

ADAPTERS: tuple[type[EngineAdapter], ...] = (Qwen3Adapter, VoxCPMAdapter)


def _pipeline(adapter: type[EngineAdapter], folder: str | None = None) -> PipelineConfig:
    stage = StagePipelineConfig(
        stage_id=0,
        model_stage=adapter.name,
        execution_type=StageExecutionType.LLM_AR,
        scheduler_cls="npu_tts.serving.scheduler.Scheduler",
        input_sources=(),
        owns_tokenizer=True,
        model_subdir=folder,
        tokenizer_subdir=folder,
        final_output=True,
        final_output_type="audio",
        engine_output_type="audio",
        sampling_constraints={"detokenize": False, "stop_token_ids": [wire.END_TOKEN]},
    )
    return PipelineConfig(model_type=adapter.name, model_arch=adapter.architecture, stages=(stage,))


def _install_port(port: ports.Port) -> None:
    """Upstream gives a config only where the checkpoint has one at its top."""
    adapter = register_tts_adapter(ported.adapter_for(port))
    register_pipeline(lambda config: _pipeline(adapter, port.config_folder if config is None else None), adapter.name)


def install() -> None:
    for adapter in ADAPTERS:
        register_tts_adapter(adapter)
        register_pipeline(_pipeline(adapter))
    for port in ports.registered():
        _install_port(port)
    status.install()
