"""Runs a port's prompt stage: a graph for each bucket, and one wait for all the prompts that come together."""

from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.graph import Buckets, GraphPool
from npu_tts.graph.transfer import download
from npu_tts.models.probe import Probed
from npu_tts.models.stages import PromptStage, Row, Stream

# Attention's memory grows with batch times length squared. More prompts than this holds take further replays.
_POSITIONS_AT_ONCE = 1024


class PromptRunner:
    """A prompt runs only beside those of its own length bucket, so a long one costs the short ones nothing."""

    def __init__(self, stage: PromptStage, pool: GraphPool, buckets: Buckets) -> None:
        self._stage, self._device, self._spare = stage, pool.device, Row(buckets.batch_size)
        self._results = torch.zeros(buckets.batch_size + 1, stage.lengths[-1], dtype=torch.float32).to(pool.device)
        self._batches = {
            length: [n for n in buckets.batches if n == 1 or n * length <= _POSITIONS_AT_ONCE]
            for length in stage.lengths
        }
        examples = [
            self._inputs([Row(slot) for slot in range(n)], length)
            for length in reversed(stage.lengths)
            for n in reversed(self._batches[length])
        ]
        self._read = Probed(self._step, examples, pool=pool, name="prompt")

    def _step(self, slots: Tensor, *inputs: Tensor) -> None:
        results = self._stage(slots, *inputs)
        self._results.index_copy_(0, slots, F.pad(results, (0, self._results.shape[1] - results.shape[1])))

    def _inputs(self, rows: list[Row], length: int) -> tuple[Tensor, ...]:
        return torch.tensor([row.slot for row in rows]), *self._stage.inputs(rows, length)

    def run(self, streams: dict[int, Stream]) -> dict[int, np.ndarray]:
        """Each slot's result, without its padding."""
        needed = {slot: self._stage.length(stream.prompt) for slot, stream in streams.items()}
        by_length = defaultdict(list)
        for slot, stream in streams.items():
            by_length[next(length for length in self._batches if length >= needed[slot])].append(Row(slot, stream))
        for length, rows in by_length.items():
            batches = self._batches[length]
            for start in range(0, len(rows), batches[-1]):
                turn = rows[start : start + batches[-1]]
                padding = [self._spare] * (next(n for n in batches if n >= len(turn)) - len(turn))
                self._read.run_for([streams[row.slot].prompt for row in turn], *self._inputs(turn + padding, length))
        results = download([self._results], self._device)[0].numpy()
        return {slot: results[slot, :length] for slot, length in needed.items()}
