"""The times of the flow's steps. They are fixed at start-up, so all that depends only on them is a table."""

import math

import torch
from torch import Tensor


def schedule(kind: str, steps: int) -> Tensor:
    even = torch.linspace(0, 1, steps + 1, dtype=torch.float32)
    return 1 - torch.cos(even * 0.5 * math.pi) if kind == "cosine" else even


def features(times: Tensor, width: int) -> Tensor:
    """The sinusoids of each step's start, (steps, width)."""
    rates = torch.exp(torch.arange(width // 2, dtype=torch.float32) * -(math.log(10_000) / (width // 2 - 1)))
    angles = 1000 * times[:-1, None] * rates
    return torch.cat([angles.sin(), angles.cos()], 1)
