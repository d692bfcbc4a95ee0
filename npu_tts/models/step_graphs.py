"""The graphs of one step for one batch: frames of the token loop, then the chunk stage, then the vocoder."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from npu_tts.graph import Buckets, Graphed, GraphPool
from npu_tts.graph.transfer import start_download
from npu_tts.models.probe import Probed
from npu_tts.models.stages import ChunkStage, FrameModel, Row, Vocoder
from npu_tts.tracing import stage

# A vocoder's last layers hold tens of channels for each sample. A batch goes through in parts, to bound that memory.
# Each part has a fixed cost, so a device that serves many streams takes larger parts.
_FEWEST_SAMPLES, _MOST_SAMPLES, _SAMPLES_FOR_EACH_SLOT = 1 << 17, 1 << 20, 1 << 14

StepResults = dict[str, Tensor]  # on the host


class RowResults(NamedTuple):
    """One row's results. The first dimension of each is the frame."""

    frames: np.ndarray  # those of the token loop, or else the latents
    latents: np.ndarray  # what the vocoder took
    status: np.ndarray | None
    audio: np.ndarray | None


class StepGraphs:
    """A step's frames gather on the device, in a buffer for its batch size, until the next stage takes them.

    A frame is kept in fp32 in front of its status, so both take one write and one download. fp32 holds ids to 2 ** 24.
    """

    def __init__(
        self,
        model: FrameModel | None,
        chunk_stage: ChunkStage | None,
        vocoder: Vocoder | None,
        frame_inputs: Callable[[list[Row]], tuple[Tensor, ...]],
        pool: GraphPool,
        buckets: Buckets,
        frame_name: str,
    ) -> None:
        self._model, self._chunk_stage, self._vocoder, self._frame_inputs = model, chunk_stage, vocoder, frame_inputs
        self._buckets, self._device = buckets, pool.device
        self._turns = torch.eye(buckets.chunks[-1], dtype=torch.bool)[:, :, None, None]
        scaled = min(_MOST_SAMPLES, buckets.batch_size * _SAMPLES_FOR_EACH_SLOT) * (pool.device.type != "cpu")
        self._samples_at_once = max(_FEWEST_SAMPLES, scaled)
        if model:
            self._blank = model.blank_frame
            self._made = self._buffers(torch.zeros(self._blank.numel() + model.status_width, dtype=torch.float32))
            idle = {n: frame_inputs([*map(Row, range(n))]) for n in buckets.batches}
            steps = [(self._turns[0], *idle[n], length) for n, length in buckets.frame_shapes()]
            self._frame = Probed(self._frame_step, steps, pool=pool, name=frame_name)
        shapes = [([*range(n)], count) for n in buckets.batches[::-1] for count in buckets.chunks[::-1]]
        if chunk_stage:
            self._latents = self._buffers(chunk_stage.blank_frame)
            examples = [self._chunk_inputs([*map(Row, slots)], count, 0) for slots, count in shapes]
            self._chunk = Graphed(self._chunk_step, examples, pool=pool, name="chunk")
        if vocoder:
            examples = [self._vocoder_inputs(slots, [], count) for slots, count in shapes]
            self._vocode = Graphed(self._vocoder_step, examples, pool=pool, name="vocoder")

    def _buffers(self, like: Tensor) -> dict[int, Tensor]:
        most = self._buckets.chunks[-1]
        return {n: like.new_zeros(most, n, *like.shape).to(self._device) for n in self._buckets.batches[::-1]}

    # On the host

    def frame(self, rows: list[Row], index: int) -> None:
        with stage("frame inputs"):
            length = self._buckets.length(max(row.position for row in rows) + 1)
            # With no KV cache a batch may be wider than its length allows, and the length does not matter.
            length = length if len(rows) <= self._buckets.widest(length) else self._buckets.lengths[0]
            inputs = self._turns[index], *self._frame_inputs(rows), length
        with stage("frame"):  # the model's own stages lie within, unless one graph hides them
            self._frame.run_for((row.stream.prompt for row in rows if row.stream), *inputs)

    def chunk(self, rows: list[Row], count: int, skipped: int) -> None:
        with stage("frame inputs"):
            inputs = self._chunk_inputs(rows, count, skipped)
        with stage("chunk"):
            self._chunk(*inputs)

    def finish(self, slots: list[int], starts: list[int], count: int) -> StepResults:
        """Run the vocoder, and start to download the results. `starts` are the frames that the vocoder has had."""
        if not self._vocoder:
            return {"made": start_download([self._made[len(slots)][:count]])[0]}
        with stage("vocoder"):
            return self._vocode.start_fetch(*self._vocoder_inputs(slots, starts, count))

    def rows_of(self, results: StepResults) -> Iterator[RowResults]:
        frames = latents = results["latents"].numpy() if self._chunk_stage else np.zeros(0)
        status, audio = None, results["audio"].numpy() if self._vocoder else None
        if self._model:
            frames, status = (
                self._frames_in(results["made"]).numpy(),
                results["made"].numpy()[:, :, self._blank.numel() :],
            )
            latents = latents if self._chunk_stage else frames
        for row in range(frames.shape[1]):
            yield RowResults(
                frames[:, row],
                latents[:, row],
                None if status is None else status[:, row],
                None if audio is None else audio[row],
            )

    def _chunk_inputs(self, rows: list[Row], count: int, skipped: int) -> tuple[Tensor, ...]:
        """The vocoder reads its buffer from the top, so frames that it skips go last."""
        assert self._chunk_stage
        slots, places = torch.tensor([row.slot for row in rows]), torch.arange(count).roll(skipped)
        return slots, places, *self._chunk_stage.inputs(rows, count)

    def _vocoder_inputs(self, slots: list[int], starts: list[int], count: int) -> tuple[Tensor, ...]:
        padded = torch.tensor(starts + [0] * (len(slots) - len(starts)))
        return torch.tensor(slots), padded[:, None] + torch.arange(count)

    # On the device

    def _frames_in(self, made: Tensor) -> Tensor:
        return made[:, :, : self._blank.numel()].to(self._blank.dtype).reshape(*made.shape[:2], *self._blank.shape)

    def _frame_step(self, turn: Tensor, *inputs: Any) -> None:
        """`turn` is True at this frame's place in the step."""
        assert self._model
        frames, status = self._model.frame(*inputs)
        made = self._made[len(frames)]
        torch.where(turn, torch.cat([frames.reshape(len(frames), -1).float(), status], 1), made, out=made)

    def _chunk_step(self, slots: Tensor, places: Tensor, *inputs: Any) -> None:
        assert self._chunk_stage
        frames = self._frames_in(self._made[len(slots)][: len(places)]).transpose(0, 1) if self._model else None
        latents = self._chunk_stage(slots, frames, *inputs).transpose(0, 1)
        self._chunk_stage.state.target.store(latents, self._latents[len(slots)], places)

    def _vocoder_step(self, slots: Tensor, positions: Tensor) -> dict[str, Tensor]:
        assert self._vocoder
        batch, count = positions.shape
        results = {"made": self._made[batch][:count]} if self._model else {}
        if self._chunk_stage:
            results["latents"] = latents = self._latents[batch][:count]
        else:
            latents = self._frames_in(results["made"])
        pieces = -(-batch // max(1, self._samples_at_once // (count * self._vocoder.frame_samples)))
        parts = zip(*(each.tensor_split(pieces) for each in (slots, positions, latents.transpose(0, 1))), strict=True)
        audio = [self._vocoder(*part) for part in parts]
        return results | {"audio": audio[0] if len(audio) == 1 else torch.cat(audio)}
