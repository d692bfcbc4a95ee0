"""Snake and SnakeBeta: x + gain * sin(frequency * x)^2.

x is (batch, channels, time). frequency and gain are (channels, 1), worked out once at load.
"""

import torch
from torch import Tensor

from npu_tts.ops.contract import EVERY_ASCEND, NOT_ASCEND, Form, Operator


def reference(x: Tensor, frequency: Tensor, gain: Tensor) -> Tensor:
    return x + gain * torch.sin(frequency * x).square()


def addcmul(x: Tensor, frequency: Tensor, gain: Tensor) -> Tensor:
    """torch-npu has no Snake kernel. This takes four stock ones and one temporary."""
    wave = (frequency * x).sin_()
    return torch.addcmul(x, wave.mul_(wave), gain)


SNAKE = Operator("snake", reference, (Form("addcmul", addcmul, EVERY_ASCEND | NOT_ASCEND),))
