"""Prints what a model takes, in bytes, as JSON. Usage: python -m tests.models.memory FOLDER [NAME=JSON...]

The names are those of `npu_tts.load`, and `frames` for the length of the speech that follows.
"""

import json
import math
import re
import sys
from pathlib import Path

import npu_tts


def resident(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def checkpoint_bytes(folder, engine):
    """The checkpoint's tensors that decoding needs, in the dtype that each runs in, and the language models' KV."""
    from npu_tts.models import qwen3_tts, voxcpm  # the engine has imported the parts of the one that it runs

    size = engine.target.dtype.itemsize
    if engine.family.name == "qwen3_tts":
        config, tensors = qwen3_tts.config.read_config(folder), qwen3_tts.tensors
        stacks, vocoder, vocoder_size = [config.talker], tensors.codec_tensors(config.codec), size
    else:
        config, tensors = voxcpm.config.read_config(folder), voxcpm.tensors
        stacks, vocoder, vocoder_size = [config.base, config.residual], tensors.vae_tensors(config.vae), 4
    model = sum(math.prod(s) for name, s in tensors.model_tensors(config).items() if "speaker_encoder" not in name)
    sound = sum(math.prod(s) for name, s in vocoder.items() if name.startswith("decoder."))
    position = sum(2 * stack.layers * stack.kv_heads * stack.head_dim for stack in stacks) * size
    return model * size + sound * vocoder_size, position * engine.buckets.batch_size * engine.buckets.capacity


def main(folder, frames=8, **options):
    """On a device, what its allocator has reserved, graphs included. On the CPU, what the process has grown by."""
    load = npu_tts.load  # imports torch
    import torch

    start = resident("VmRSS")
    model = load(folder, **options)
    if model.engine.target.device.type == "cpu":
        peak, used = lambda: resident("VmHWM") - start, lambda: resident("VmRSS") - start
    else:
        device = torch.get_device_module(model.engine.target.device)
        peak, used = device.max_memory_reserved, device.memory_reserved
    loaded, trace = peak(), [used() for _ in model.stream("Hello there", seed=1, max_frames=frames)]
    weights, kv = checkpoint_bytes(folder, model.engine)
    sizes = {"weights": weights, "kv": kv, "per_frame": sum(model.engine.facts()["weight_bytes"].values())}
    unfused = [choice.operator for choice in model.engine.target.choices if choice.implementation == "reference"]
    print(json.dumps(sizes | {"unfused": unfused, "loaded": loaded, "peak": peak(), "trace": trace}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), **{name: json.loads(value) for name, value in (arg.split("=") for arg in sys.argv[2:])})
