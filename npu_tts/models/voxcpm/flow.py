"""The flow solver. It turns noise into one patch of latents, by Euler steps of a small bidirectional transformer."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.layers.transformer import Rotary, Stack
from npu_tts.models.checkpoint import Weights, pair
from npu_tts.models.voxcpm.config import Config
from npu_tts.models.voxcpm.tensors import DIT
from npu_tts.ops import FLOW_STEP, Target


def _schedule(steps: int, dtype: torch.dtype) -> tuple[Tensor, list[float]]:
    """Return the time and size of each step. The reference skips the first, or the first 4% from 49 steps up.

    The arithmetic has the dtype and the order of the reference implementation, because training saw those roundings.
    """
    grid = torch.linspace(1, 0, steps + 1, dtype=dtype)
    grid = grid + (torch.cos(math.pi / 2 * grid) - 1 + grid)
    times, sizes, now = [], [], grid[0]
    for goal in grid[1:]:
        times.append(now)
        sizes.append(float(now - goal))
        now = now - (now - goal)
    skipped = max(1, int(len(grid) * 0.04))
    return torch.stack(times[skipped:]), sizes[skipped:]


def _time_features(read: Weights, name: str, times: Tensor, width: int) -> Tensor:
    """(steps,) to (steps, width), in the dtype of `times`."""
    rates = torch.exp(torch.arange(width // 2, dtype=times.dtype) * -(math.log(10000) / (width // 2 - 1)))
    angles = 1000 * times[:, None] * rates
    first, second = ([t.to(times.dtype) for t in pair(read, f"{DIT}{name}_mlp.linear_{i}")] for i in (1, 2))
    return F.linear(F.silu(F.linear(torch.cat([angles.sin(), angles.cos()], 1), *first)), *second)


class Flow:
    """The two guidance branches share each call. The first half of its rows is conditional, and the second is not."""

    def __init__(self, target: Target, config: Config, read: Weights, batches: tuple[int, ...], steps: int) -> None:
        shape = config.dit
        self._separate = config.version == 2  # the two states and the time are tokens of their own, not one sum
        tokens = 2 * config.patch + (3 if self._separate else 1)
        self._stack = Stack(target, shape, read, f"{DIT}decoder.", "DiT", cached=False, positions=tokens, reread=True)
        self._step = target.choose(FLOW_STEP, "DiT", size=config.patch * config.vae.latent)
        names = ("lm_to_dit_proj", "res_to_dit_proj", f"{DIT}cond_proj", f"{DIT}in_proj", f"{DIT}out_proj")
        self._from_base, self._from_residual, self._cond, self._enter, self._exit = (
            [*map(target.put, pair(read, name))] for name in names
        )
        times, self._sizes = _schedule(steps, target.dtype)
        self.weight_bytes = len(self._sizes) * self._stack.nbytes
        features = _time_features(read, "time", times, shape.width)
        self._times = target.put(features + _time_features(read, "delta_time", times.new_zeros(1), shape.width))
        rotary = Rotary(target, shape, tokens)
        self._rotations = {batch: rotary.constant(2 * batch, 0, tokens) for batch in batches}
        self._unconditional = target.zeros(max(batches), 2 if self._separate else 1, shape.width)

    def __call__(self, base: Tensor, residual: Tensor, previous: Tensor, noise: Tensor, guidance: Tensor) -> Tensor:
        """The two models' states (batch, width), the previous patch, fp32 noise of its shape, and guidance (batch,)."""
        batch, patch, _ = previous.shape
        states = [F.linear(base, *self._from_base), F.linear(residual, *self._from_residual)]
        conditional = torch.stack(states, 1) if self._separate else (states[0] + states[1])[:, None]
        mu = torch.cat([conditional, self._unconditional[:batch]]).unflatten(0, (2, batch))
        condition = F.linear(previous, *self._cond).expand(2, -1, -1, -1)

        x, rounded = noise.flatten(1), noise.to(previous.dtype)
        for time, size in zip(self._times, self._sizes, strict=True):
            head = [mu, time.expand(2, batch, 1, -1)] if self._separate else [mu + time]
            noisy = F.linear(rounded.view_as(previous), *self._enter).expand(2, -1, -1, -1)
            y = self._stack(torch.cat([*head, condition, noisy], 2).flatten(0, 1), self._rotations[batch])
            velocity = F.linear(y, *self._exit)[:, -patch:]  # for all tokens, because slicing first would cost a copy
            x, rounded = self._step(velocity.flatten(1), x, guidance, size)
        return rounded.view_as(previous)
