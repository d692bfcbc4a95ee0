"""The code predictor. It takes the talker's state and a frame's first code, and predicts the other codes in order."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.layers.kv_cache import ScratchCache
from npu_tts.layers.linear import Linear
from npu_tts.layers.transformer import Rotary, Stack
from npu_tts.models.checkpoint import Weights, pair
from npu_tts.models.qwen3_tts.config import Config
from npu_tts.ops import Target
from npu_tts.tracing import stage

_PREFIX = "talker.code_predictor."


class Predictor:
    """`table` is the talker's stacked codec table, and `batches` the batch sizes that will be used."""

    def __init__(self, target: Target, config: Config, read: Weights, table: Tensor, batches: tuple[int, ...]) -> None:
        shape, steps = config.predictor, config.groups - 1
        self._stack = Stack(target, shape, read, f"{_PREFIX}model.", "predictor", positions=config.groups, reread=True)
        self._heads = [Linear(target, "predictor heads", read(f"{_PREFIX}lm_head.{i}.weight")) for i in range(steps)]
        self.weight_bytes = sum(self._stack.nbytes + head.nbytes for head in self._heads)
        self._narrow = None
        if shape.width != config.talker.width:
            weight, bias = map(target.put, pair(read, f"{_PREFIX}small_to_mtp_projection"))
            self._narrow = weight, bias
            table = F.linear(table, weight, bias)  # once here, not at every step
        self._tables = table.tensor_split(config.code_offsets[1:])

        # Every frame uses the same positions, so rotations and cache places are constants.
        self._cache = ScratchCache(target, shape, max(batches), config.groups)
        rotary = Rotary(target, shape, config.groups)
        spans = [(0, 2), *((start, 1) for start in range(2, config.groups))]
        self._steps = {
            batch: [(rotary.constant(batch, *span), self._cache.view(batch, *span)) for span in spans]
            for batch in batches
        }

    @stage("code predictor")
    def __call__(self, state: Tensor, first: Tensor, pick: Callable[[int, Tensor], Tensor]) -> Tensor:
        """state (batch, width) and first (batch,) to all the codes, (batch, groups).

        `pick(group, logits)` chooses each code.
        """
        if self._narrow:
            state = F.linear(state, *self._narrow)
        codes = [first]
        for step, (rotation, view) in enumerate(self._steps[len(first)]):
            x = F.embedding(codes[-1], self._tables[step])[:, None]
            if step == 0:
                x = torch.cat([state[:, None], x], 1)
            x = self._stack(x, rotation, self._cache.layers, view)
            codes.append(pick(step + 1, self._heads[step](x[:, -1])))
        return torch.stack(codes, 1)
