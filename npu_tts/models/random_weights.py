"""What the families' random checkpoints share."""

import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from npu_tts.layers.transformer import StackShape

STEADY, MARK = 0, 1  # two channels of the residual stream, set aside for the clock
_LOUDNESS = 0.12  # RMS of the wave


def normal(name: str, shape: tuple[int, ...], seed: int) -> Tensor:
    """A tensor's draw depends on the seed and its own name alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode())))


def level(wave: Tensor) -> tuple[float, float]:
    """The gain and offset that centre `wave` well inside -1..1.

    They are rounded, so that the last bits of this machine's arithmetic do not reach the file.
    """
    return float(f"{_LOUDNESS / wave.std():.2g}"), float(f"{wave.mean():.2g}")


def write_json(folder: Path, files: Mapping[str, Any]) -> None:
    for path, content in files.items():
        (folder / path).write_text(json.dumps(content, indent=1, ensure_ascii=False), encoding="utf-8")


def wire_clock(model: dict[str, Tensor], prefix: str, shape: StackShape, frames: int) -> None:
    """Make a stack's MARK channel large from about `frames` positions after a marked one on; never if that is 0.

    The caller sees to it that the stack's input has STEADY at 1 and MARK at 0, but for that one position. In the first
    layer one head gets a constant query, and a key and value at the marked position alone. RoPE turns the query with
    the distance, so after `frames` the head swings to that position and copies its MARK.
    """
    for name, tensor in model.items():
        if name.startswith(prefix) and name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor[MARK] = 0
        elif name.startswith(f"{prefix}layers.0.") and name.endswith("_proj.bias"):  # the clock's head lies within
            tensor[: shape.head_dim] = 0
    if not frames:
        return
    # Take the pair of dimensions that turns about one radian in that time, and aim the query to cross the key then.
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
    q[pair[0], STEADY], q[pair[1], STEADY] = -64 * math.sin(angle), -64 * math.cos(angle)
    k[pair[0], MARK] = 64
    v[0] = 0
    v[0, MARK] = 1
    out[MARK, 0] = 400
