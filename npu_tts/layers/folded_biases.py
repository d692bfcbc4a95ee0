"""Moves biases into the matrices. Where weights are in the NZ layout, each bias would take a kernel of its own.

A LayerNorm with no gain and a shift of `SHIFT` gives rows whose mean is exactly `SHIFT`. So a matrix can read a
constant from them. All functions take and return host tensors.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

SHIFT = 0.25  # it is small, so the rows are rounded hardly more than without it
_CONSTANT, _BLOCK = 8.0, 16  # GELU leaves 8 as it is. The cube unit works on blocks of 16 channels


def after_norm(weight: Tensor, bias: Tensor | float, gain: Tensor, shift: Tensor) -> Tensor:
    """The matrix (..., outputs, width) that also does the work of `bias`, and of its LayerNorm's gain and shift."""
    weight = weight.double()
    scaled, constant = weight * gain, weight @ shift.double() + bias
    return scaled - scaled.mean(-1, keepdim=True) + constant[..., None] / (SHIFT * weight.shape[-1])


def through_gelu(up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same MLP with no second bias. It has some more hidden channels, which are constant and carry that bias."""
    columns = (down_bias / (_CONSTANT * _BLOCK))[:, None].expand(-1, _BLOCK)
    return F.pad(up, (0, 0, 0, _BLOCK)), F.pad(up_bias, (0, _BLOCK), value=_CONSTANT), torch.cat([down, columns], 1)


def into_values(values: Tensor, out: Tensor, out_bias: Tensor) -> Tensor | None:
    """A bias of attention's values that does the work of its output's bias, since attention's weights sum to 1.

    It is None if no such bias exists, or if it is so large that the values would be rounded more coarsely.
    """
    out, wanted = out.double(), out_bias.double()
    bias = torch.linalg.pinv(out) @ wanted
    exact = (out @ bias - wanted).norm() <= 1e-9 * wanted.norm()
    return bias if exact and bias.norm() <= values.double().norm() else None
