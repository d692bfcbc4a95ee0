"""Takes the mel of a flow's call through the vocoder, one block of every row at a time.

A row that is alone takes two blocks at a time, because most of such a replay is the fixed cost of its kernels.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_tts.graph import Buckets, Graphed, GraphPool
from npu_tts.layers.hift import Hift
from npu_tts.models.probe import Probed, choose
from npu_tts.tracing import stage

_MOST_ROWS = 16  # more would gain little, and the columns of its last convolutions would take gigabytes


class Span(NamedTuple):
    """Frames that the vocoder takes for one slot. They are counted from the start of the speech."""

    slot: int
    prompt: object  # None if no probe may record it
    start: int  # 0 or less at the start of a speech
    stop: int  # the frames from here on are silent
    until: int  # the vocoder takes whole blocks until it has had this frame
    place: int  # where frame 0 is in the flow's result


class Sounded(NamedTuple):
    """What one replay made for one slot. Its tensor is on the host, and valid after the next wait."""

    span: Span
    start: int
    values: Tensor  # (frames, mel channels + samples): each frame that went in, and the audio that came out meanwhile


class Sounder:
    def __init__(self, vocoder: Hift, mel: Tensor, block: int, pool: GraphPool, buckets: Buckets) -> None:
        self._vocoder, self._mel, self._block, self._buckets = vocoder, mel, block, buckets
        self._batches = [batch for batch in buckets.batches if batch <= _MOST_ROWS]
        idle = [self._inputs([*range(batch)], [], block) for batch in self._batches[::-1]]
        self._sound = Probed(
            self._step, [*idle[:-1], self._inputs([0], [], 2 * block), idle[-1]], pool=pool, name="vocoder"
        )
        self._reset = Graphed(vocoder.state.clear, [inputs[:1] for inputs in idle], pool=pool, name="vocoder reset")

    @stage("vocoder")
    def run(self, spans: list[Span]) -> list[Sounded]:
        new, most = [span.slot for span in spans if span.start <= 0], self._batches[-1]
        for start in range(0, len(new), most):
            self._reset(torch.tensor(self._buckets.padded(new[start : start + most], self._batches)))
        blocks, waiting = list[Sounded](), [(span, span.start) for span in spans]
        while waiting:
            waiting.sort(key=lambda row: row[1] - row[0].until)  # so the last replays are not one slot's alone
            rows = waiting[:most]
            alone = len(waiting) == 1 and rows[0][1] + self._block < rows[0][0].until
            size = self._block * (2 if alone else 1)
            inputs = self._inputs(self._buckets.padded([span.slot for span, _ in rows], self._batches), rows, size)
            results = self._sound.start_fetch(*inputs)
            self._sound.record([span.prompt for span, _ in rows if span.prompt], *inputs)
            blocks += (Sounded(*row, values) for row, values in zip(rows, results, strict=False))
            waiting[:most] = ((span, at + size) for span, at in rows if at + size < span.until)
        return blocks

    def _inputs(self, slots: list[int], rows: list[tuple[Span, int]], size: int) -> tuple[Tensor, ...]:
        starts, places = np.zeros(len(slots), np.int64), np.zeros((len(slots), size), np.int64)
        sounding = np.zeros(places.shape, np.float32)
        for row, (span, start) in enumerate(rows):
            frames = start + np.arange(size)
            starts[row], sounding[row] = start, (frames >= 0) & (frames < span.stop)
            places[row] = span.place + frames.clip(0, span.stop - 1)
        return torch.tensor(slots), *map(torch.from_numpy, (starts, places, sounding))

    def _step(self, slots: Tensor, starts: Tensor, places: Tensor, sounding: Tensor) -> Tensor:
        mel = self._mel.index_select(0, places.flatten()).view(*places.shape, -1)
        return torch.cat([mel, self._vocoder(slots, starts, mel, sounding, self._watched)], 2)

    def _watched(self, pitch: Tensor) -> Tensor:
        """The phase is the sum of the pitch, so two correct runs drift apart unless a probe forces the pitch.

        Each block is one choice, since the two runs may group their blocks differently.
        """
        blocks = [choose("pitch", block) for block in pitch.split(self._block, 1)]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1)
