"""Shared parts of the random checkpoints that `npu-tts make-checkpoint` writes.

A comparison on these weights must be able to fail. So no tensor is left at zero or one, where a missing or swapped
tensor would go unseen. The output depends on every input, the audio is not clipped, and the speech ends.
"""

import json
import math
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from npu_tts.layers.transformer import Shapes, StackShape
from npu_tts.platform.outputs import whole_file

CONSTANT, TIMER = 0, 1  # two channels of the residual stream, which `add_stop_timer` uses
_LOUDNESS = 0.12  # RMS of the wave


def normal(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """The values depend only on the seed and the tensor's name."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode())))


def draw(
    shapes: Shapes, seed: int, scale: Callable[[str, Tensor], Tensor], dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """`scale(name, values)` turns standard normal values into those that suit the tensor."""
    return {name: scale(name, normal(name, shape, seed)).to(dtype=dtype) for name, shape in shapes.items()}


def set_loudness(wave: Tensor, weight: Tensor, bias: Tensor) -> None:
    """Change the last layer, which made `wave`, so that its output is centred and well inside -1..1.

    The gain and the offset are rounded, so that every machine writes the same file.
    """
    gain, mean = float(f"{_LOUDNESS / wave.std():.2g}"), float(f"{wave.mean():.2g}")
    weight.mul_(gain)
    bias.sub_(mean).mul_(gain)


def write_files(folder: Path, files: Mapping[str, Any]) -> None:
    """Text and bytes are written as they are. Otherwise the suffix chooses safetensors, a pickle or JSON."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        with whole_file(path) as file:
            if isinstance(content, str | bytes):
                file.write(content.encode() if isinstance(content, str) else content)
            elif path.suffix == ".safetensors":
                save_file(content, file.name, {"format": "pt"})  # `save` would hold a second copy in memory
            elif path.suffix in (".bin", ".pt", ".pth"):
                torch.save(content, file)
            else:
                file.write(json.dumps(content, indent=1, ensure_ascii=False).encode())


def add_stop_timer(model: dict[str, Tensor], prefix: str, shape: StackShape, frames: int) -> None:
    """Make a stack's TIMER channel large about `frames` positions after the start of speech, or never if that is 0.

    The caller must set the stack's input so that CONSTANT is always 1, and TIMER is 1 at the start position and 0
    elsewhere. One head of the first layer gets a constant query, and a key and a value at the start position only. RoPE
    rotates the query with the distance, so after `frames` positions the head attends to the start and copies its TIMER.
    """
    for name, tensor in model.items():
        if name.startswith(prefix) and name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[TIMER] = 0
        elif name.startswith(f"{prefix}layers.0.") and name.endswith("_proj.bias"):  # the timer's head is the first one
            tensor[: shape.head_dim] = 0
    if not frames:
        return
    # Use the pair of dimensions that rotates by about one radian in that time. The query starts to match the key then.
    dim, attention, angles = shape.head_dim, f"{prefix}layers.0.self_attn", frames * shape.rates()
    low = int(angles.log().abs().argmin())
    pair, angle = [low, low + dim // 2], float(angles[low])
    q, k, v, out = (model[f"{attention}.{x}_proj.weight"] for x in "qkvo")
    for weight, norm in ((q, "q_norm"), (k, "k_norm")):
        weight.view(-1, dim, shape.width)[:, pair] = 0
        weight[:dim] = 0
        if shape.biased:
            model[f"{attention}.{norm[0]}_proj.bias"].view(-1, dim)[:, pair] = 0
        if shape.qk_norm:
            model[f"{attention}.{norm}.weight"][pair] = 6
    q[pair[0], CONSTANT], q[pair[1], CONSTANT] = -64 * math.sin(angle), -64 * math.cos(angle)
    k[pair[0], TIMER] = 64
    v[0] = 0
    v[0, TIMER] = 1
    out[TIMER, 0] = 400
