"""Registers one single-stage pipeline for each port. A config's `pipeline:` key picks it."""

import pkgutil

from vllm_omni.config.pipeline_registry import register_pipeline
from vllm_omni.config.stage_config import PipelineConfig, StageExecutionType, StagePipelineConfig
from vllm_omni.entrypoints.openai.tts_adapters import register_tts_adapter

from npu_tts.config import ports
from npu_tts.serving import logger, status, wire


def _pipeline(port: ports.Port, folder: str | None) -> PipelineConfig:
    stage = StagePipelineConfig(
        stage_id=0,
        model_stage=port.pipeline,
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
    return PipelineConfig(model_type=port.pipeline, model_arch=port.architecture, stages=(stage,))


def _install(port: ports.Port) -> None:
    """Each port gets an adapter with its own name. With an upstream adapter's name, one stage would not stream."""
    facts = {"port": port, "name": port.pipeline, "stage_keys": frozenset({port.pipeline})}
    register_tts_adapter(type(port.pipeline, (pkgutil.resolve_name(port.adapter),), facts))
    # Upstream passes a config only if the checkpoint has a config.json at its top level.
    register_pipeline(lambda config: _pipeline(port, port.config_folder if config is None else None), port.pipeline)


def install() -> None:
    for port in ports.registered():
        try:
            _install(port)
        except (AttributeError, ImportError, ValueError) as error:
            logger.warning("%s cannot be served, since its %s cannot be imported: %s", port.title, port.adapter, error)
    status.install()
