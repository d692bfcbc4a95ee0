"""Sizes the KV cache from the device's free memory, before the weights are loaded."""

from dataclasses import replace
from pathlib import Path

import torch

from npu_tts.config import models
from npu_tts.config.findings import LARGEST_SHARE
from npu_tts.config.omni import memory
from npu_tts.options import Options


def with_cache_size(options: Options, folder: Path, share: float = LARGEST_SHARE) -> Options:
    """Fills in `cache_positions`, so that the engine takes at most `share` of the device, and leaves some free.

    The size doubles from that of a server's plan until every request can be as long as possible. So a little more or
    less free memory gives the same size, and the self-check's verdicts stay valid.
    """
    if options.cache_positions or options.device == "cpu" or (model := models.at(folder)) is None:
        return options
    device = torch.device(str(options.device))
    free, total = torch.get_device_module(device).mem_get_info(device)
    budget = min(share * total, free - (1 - LARGEST_SHARE) * total) / memory.GIB
    sizes = str(options.dtype), options.batch_size, options.max_length, options.chunk_frames
    positions, most = memory.planned_positions(model, *sizes[1:3]), options.batch_size * options.max_length
    while positions < most and memory.ours(model, *sizes, min(most, 2 * positions))[0].total <= budget:
        positions *= 2
    return replace(options, cache_positions=positions) if positions < most else options
