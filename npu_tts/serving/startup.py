"""From vLLM's config to a running engine."""

from typing import Any

import torch

from npu_tts.engine import Engine, open_engine
from npu_tts.engine.device import TARGET_OPTIONS, open_target
from npu_tts.errors import InputError
from npu_tts.models import family_of
from npu_tts.serving.stub import checkpoint_of


def check(config: Any) -> None:
    """Settings that this runner would otherwise ignore, or break on."""
    parallel, scheduler = config.parallel_config, config.scheduler_config
    refused = {
        "tensor or pipeline parallelism (use num_replicas for more cards)": parallel.world_size > 1,
        "quantization": config.model_config.quantization,
        "async_scheduling": scheduler.async_scheduling,
        "enable_prefix_caching": config.cache_config.enable_prefix_caching,
    }
    if named := [name for name, is_set in refused.items() if is_set]:
        raise InputError(f"npu-tts does not support {', '.join(named)}. Switch that off, or set NPU_TTS_DISABLE=1.")


def engine_of(config: Any, device: torch.device) -> Engine:
    model = config.model_config
    folder = checkpoint_of(model)

    def overrides(*names: str) -> dict[str, Any]:
        return {name: getattr(model.hf_config, name) for name in names if hasattr(model.hf_config, name)}

    return open_engine(
        folder,
        open_target(device, model.dtype, **overrides(*TARGET_OPTIONS)),
        slots=config.scheduler_config.max_num_seqs,
        max_length=model.max_model_len,
        **overrides("chunk_frames", "graphs", "stage_graphs", *family_of(folder).decoder_options),
    )
