"""Starts the engine from vLLM's config."""

import time
from typing import Any

import torch

from npu_tts.config.omni import options
from npu_tts.config.stock_pipelines import RUNTIME_CONFIG
from npu_tts.engine import Engine
from npu_tts.engine.device import with_defaults
from npu_tts.engine.loading import open_engine
from npu_tts.engine.memory import with_cache_size
from npu_tts.engine.spec import EngineSpec
from npu_tts.errors import InputError
from npu_tts.models.families import family_of, port_of
from npu_tts.options import HF_OVERRIDES, Options
from npu_tts.serving.stub import checkpoint_of


def check(config: Any) -> None:
    """Refuses the settings that our runner would ignore or break on. The lint rules catch most of them earlier."""
    parallel = config.parallel_config
    refused = {
        "tensor parallelism (set NPU_TTS_DEVICES for a copy on each card)": parallel.tensor_parallel_size > 1,
        "pipeline or context parallelism": parallel.world_size > parallel.tensor_parallel_size,
        "quantization": config.model_config.quantization,
        "async_scheduling": config.scheduler_config.async_scheduling,
        "enable_prefix_caching": config.cache_config.enable_prefix_caching,
        "enable_lora (give an adapter as lora, under hf_overrides)": config.lora_config,
        "load_format": config.load_config.load_format != "auto",
    }
    if named := [name for name, is_set in refused.items() if is_set]:
        raise InputError(f"npu-tts does not support {', '.join(named)}. Switch that off, or set NPU_TTS_DISABLE=1.")


def engine_of(config: Any, device: torch.device) -> Engine:
    """vLLM has put `hf_overrides` on top of the checkpoint's config.json, which may hold stock's key for a LoRA."""
    started, model = time.perf_counter(), config.model_config
    folder = checkpoint_of(model)
    names = *HF_OVERRIDES, *family_of(folder).decoder_options, options.LORA, RUNTIME_CONFIG
    chosen = Options.of(
        device=device,
        dtype=model.dtype,
        batch_size=config.scheduler_config.max_num_seqs,
        max_length=model.max_model_len,
        **options.for_ours({name: getattr(model.hf_config, name, None) for name in names}),
    )
    chosen = with_cache_size(with_defaults(chosen), folder, config.cache_config.gpu_memory_utilization)
    return open_engine(EngineSpec(port_of(folder).family, folder, chosen), started)
