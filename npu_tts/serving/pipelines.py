"""Registers one single-stage pipeline for each model family, and picks it when the user names no config."""

import functools
import os
import sys
from dataclasses import replace
from typing import Any

import torch
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm_omni.config.config_factory import StageConfigFactory
from vllm_omni.config.pipeline_registry import register_pipeline
from vllm_omni.config.stage_config import PipelineConfig, StageExecutionType, StagePipelineConfig
from vllm_omni.engine import omni_engine_base
from vllm_omni.entrypoints.openai.tts_adapters import register_tts_adapter

from npu_tts.config.files import stage_config
from npu_tts.platform.chips import family_of
from npu_tts.serving import logger, wire
from npu_tts.serving.adapter import EngineAdapter
from npu_tts.serving.qwen3_tts import Qwen3Adapter
from npu_tts.serving.voxcpm import VoxCPMAdapter

ADAPTERS: tuple[type[EngineAdapter], ...] = (Qwen3Adapter, VoxCPMAdapter)
_SERVING_VARIABLE = "NPU_TTS_SERVING"


def _pipeline(adapter: type[EngineAdapter]) -> PipelineConfig:
    stage = StagePipelineConfig(
        stage_id=0,
        model_stage=adapter.name,
        execution_type=StageExecutionType.LLM_AR,
        scheduler_cls="npu_tts.serving.scheduler.Scheduler",
        input_sources=(),
        owns_tokenizer=True,
        final_output=True,
        final_output_type="audio",
        engine_output_type="audio",
        sampling_constraints={"detokenize": False, "stop_token_ids": [wire.END_TOKEN]},
    )
    return PipelineConfig(model_type=adapter.name, model_arch=adapter.architecture, stages=(stage,))


@functools.cache
def _our_config(family: str) -> str | None:
    soc = torch.get_device_module("npu").get_device_name(0)  # opens no device
    path = stage_config(family, family_of(soc))
    if path is None:
        logger.warning("npu-tts has no config for the chip %s, so vLLM-Omni's own pipeline serves this model.", soc)
        return None
    logger.info("npu-tts serves %s on %s with %s. NPU_TTS_DISABLE=1 gives stock.", family, soc, path)
    return str(path)


def _config_json(model: str) -> dict[str, Any]:
    try:
        return get_hf_file_to_dict("config.json", model, revision=None) or {}
    except Exception:  # not ours to judge: upstream goes on to other ways, and reports what it cannot read
        return {}


def install() -> None:
    for adapter in ADAPTERS:
        register_tts_adapter(adapter)
        register_pipeline(_pipeline(adapter))
    _keep_event_driven()
    if _under_vllm_serve():
        _prefer_ours()


def _under_vllm_serve() -> bool:
    """A program that builds its own `Omni` writes prompts for the stock stages, so it must keep them."""
    if "vllm_omni.entrypoints.cli.serve" in sys.modules:
        os.environ[_SERVING_VARIABLE] = "1"  # for further API servers, which start as new interpreters
    return _SERVING_VARIABLE in os.environ


def _keep_event_driven() -> None:
    """Upstream chooses its event-driven orchestrator by the pipeline's name. The other one polls for every chunk."""
    stock = omni_engine_base._event_driven_orch_default_for_pipeline
    ours = {adapter.name for adapter in ADAPTERS}
    omni_engine_base._event_driven_orch_default_for_pipeline = lambda name: name in ours or stock(name)


def _prefer_ours() -> None:
    """Upstream picks the pipeline before it reads a default file, so that file's `pipeline:` key cannot choose ours.

    Its own pipeline stays registered, for a user's two-stage file.
    """
    stock = StageConfigFactory.get_pipeline_config

    def get_pipeline_config(
        model: str, trust_remote_code: bool, deploy_config_path: str | None = None, user_deploy_config: Any = None
    ) -> Any:
        if deploy_config_path is None and user_deploy_config is None:
            config = _config_json(model)
            for adapter in ADAPTERS:
                if adapter.family.recognises(config) and (path := _our_config(adapter.family.name)):
                    return replace(_pipeline(adapter), default_deploy_config_name=path)
        return stock(model, trust_remote_code, deploy_config_path, user_deploy_config)

    StageConfigFactory.get_pipeline_config = staticmethod(get_pipeline_config)
