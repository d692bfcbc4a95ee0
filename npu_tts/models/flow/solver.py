"""Runs a flow: its encoder once, and then a guided Euler step for each of its times.

One graph holds one Euler step, and is replayed for each. A graph of all steps would make start-up ten times as long.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from npu_tts.graph import Buckets, Graphed, GraphPool
from npu_tts.layers.flow_cache import FlowTables, FlowView
from npu_tts.models.flow.calls import Call, Piece, Shape, shapes_for
from npu_tts.ops import PAGE, Target
from npu_tts.ops.contract import pieces
from npu_tts.tracing import stage

BRANCHES = 2  # of classifier-free guidance: with the conditions, and without


@dataclass(frozen=True)
class FlowRoom:
    """The sizes of a flow's cache. `buckets` describes its pool: `pages` of them, for speeches of `capacity` frames."""

    buckets: Buckets
    steps: int
    block: int  # the frames that attend to each other in a stream

    @classmethod
    def of(cls, buckets: Buckets, frames: int, pages: int, steps: int, block: int) -> "FlowRoom":
        most = buckets.batch_size * frames // PAGE
        return cls(replace(buckets, lengths=(frames,), pages=max(1, min(pages, most))), steps, block)

    @property
    def _every_shape(self) -> list[Shape]:
        return shapes_for(self.buckets.batches, self.block, self.buckets.capacity)

    @property
    def scratch(self) -> int:
        """The pages that one branch of the largest call writes."""
        return pieces(max(each.batch * each.frames for each in self._every_shape), PAGE)

    @property
    def shapes(self) -> list[Shape]:
        """CANN's attention wants the cache to have as many pages as all its rows read."""
        pages = self.scratch + self.buckets.pages * self.steps
        return [each for each in self._every_shape if each.batch * each.length <= pages * PAGE]

    def encoder_tables(self, target: Target, widths: list[int]) -> FlowTables:
        return FlowTables(target, widths, 1 + self.scratch + self.buckets.pages)

    def estimator_tables(self, target: Target, widths: list[int]) -> FlowTables:
        """Each step and each branch has values of its own for a frame."""
        return FlowTables(target, widths, 1 + BRANCHES * (self.scratch + self.buckets.pages * self.steps))


class FlowEncoder(Protocol):
    tables: list[FlowTables]  # from `FlowRoom.encoder_tables`, if it keeps anything

    def inputs(self, call: Call, /) -> tuple[Tensor, ...]:
        """Host tensors for the frames of this call."""

    def __call__(self, *inputs: Any) -> Tensor:
        """The conditions of each frame, (batch, frames, channels). The unguided branch gets zeros in their place."""


class Estimator(Protocol):
    tables: FlowTables
    span: int  # the most earlier frames that one of its convolutions reads

    def __call__(self, x: Tensor, step: Tensor, frames: Tensor, view: FlowView, /) -> Tensor:
        """The velocity at time number `step`, (1,). x has the mel and then the conditions; `frames` numbers them."""


@dataclass(frozen=True, kw_only=True)
class FlowModel:
    room: FlowRoom
    encoder: FlowEncoder
    estimator: Estimator
    conditions: int  # their channels
    noise: Tensor  # on the host: where each frame starts, (frames, mel channels)
    times: Tensor  # on the host: from 0 to 1, one more than the steps
    guidance: float
    ratio: int  # frames for each token
    lookahead: int  # later tokens that the encoder reads


class Solver:
    """After `run`, `mel` holds the call's frames, row after row."""

    def __init__(self, model: FlowModel, target: Target, pool: GraphPool) -> None:
        self._model, self._room, self._exact = model, model.room, pool.device.type == "cpu"
        self.shapes, self._scratch = model.room.shapes, model.room.scratch
        self.mel = target.zeros(self._scratch * PAGE, model.noise.shape[1], dtype=torch.float32)
        self._conditions = target.zeros(self._scratch * PAGE, model.conditions)
        self._noise = model.noise.float().contiguous().to(pool.device)
        self._columns = target.put(torch.arange(model.room.buckets.capacity))
        weights = torch.tensor([1 + model.guidance, -model.guidance], dtype=torch.float32)
        self._weights = model.times.diff()[:, None].float() * weights

        self._step: Callable[..., object] = self._euler_step
        self._begin: Callable[..., object] = self._encode
        if not self._exact:  # a CPU has no graphs, so it needs no padding
            calls = [self._example(shape) for shape in self.shapes[::-1]]
            self._step = Graphed(self._step, [self._step_inputs(call, 0) for call in calls], pool=pool, name="flow")
            self._begin = Graphed(self._begin, map(self._begin_inputs, calls), pool=pool, name="flow encoder")

    def call(self, shape: Shape, members: list[Piece]) -> Call:
        if self._exact:
            length = pieces(max(each.stop for each in members), PAGE) * PAGE
            frames = shape.frames if shape.packed else max(each.stop - each.start for each in members)
            shape = Shape(sum(len(each.rows(frames)) for each in members), frames, length, shape.packed)
        rows = [row for each in members for row in each.rows(shape.frames)]
        return Call(shape, [*rows, *[Piece(-1)] * (shape.batch - len(rows))])

    def run(self, call: Call) -> None:
        with stage("flow encoder"):
            self._begin(*self._begin_inputs(call))
        with stage("flow"):
            for step in range(self._room.steps):
                self._step(*self._step_inputs(call, step))

    def wipe(self, pages: Iterable[int]) -> None:
        """Zero these pages of the pool, and the scratch pages."""
        pages, steps = list(pages), self._room.steps
        parts = [(tables, 1, 1) for tables in self._model.encoder.tables]
        for tables, branches, lanes in (*parts, (self._model.estimator.tables, BRANCHES, BRANCHES * steps)):
            first = 1 + branches * self._scratch
            tables.wipe([range(first), *(range(first + n * lanes, first + (n + 1) * lanes) for n in pages)])

    def _example(self, shape: Shape) -> Call:
        """A packed row ends with the bucket, in a page of its own. Rows for which the pool has none only pad."""
        (batch, frames, length, packed), pool = shape, self._room.buckets.pages
        if not packed:
            return Call(shape, [Piece(-1, None, 0, frames)] * batch)
        last_first = batch * np.arange(length // PAGE)[::-1]
        rows = [Piece(-1, None, length - frames, length, (row + last_first) % pool) for row in range(min(batch, pool))]
        return Call(shape, rows + [Piece(-1)] * (batch - len(rows)))

    def _frames(self, call: Call) -> np.ndarray:
        return call.frames().clip(max=len(self._columns) - 1)

    def _begin_inputs(self, call: Call) -> tuple[Tensor, ...]:
        return torch.from_numpy(self._frames(call)), *self._model.encoder.inputs(call)

    def _step_inputs(self, call: Call, step: int) -> tuple[Tensor, ...]:
        model, lanes = self._model, BRANCHES * self._room.steps
        branches = (
            call.addresses(BRANCHES * self._scratch, model.estimator.span, lanes, BRANCHES * step + branch, branch)
            for branch in range(BRANCHES)
        )
        pages, window = map(np.concatenate, zip(*branches, strict=True))
        ends, frames = (np.tile(x, (BRANCHES, 1)) for x in (call.ends(self._room.block), self._frames(call)))
        arrays = pages.astype(np.int32), window, ends, frames, np.array([step])
        return *map(torch.from_numpy, arrays), self._weights[step]

    # On the device

    def _encode(self, frames: Tensor, *inputs: Tensor) -> None:
        self._conditions[: frames.numel()].copy_(self._model.encoder(*inputs).flatten(0, 1))
        self.mel[: frames.numel()].copy_(self._noise.index_select(0, frames.flatten()))

    def _euler_step(
        self, pages: Tensor, window: Tensor, ends: Tensor, frames: Tensor, step: Tensor, weights: Tensor
    ) -> None:
        count = frames.numel() // BRANCHES
        mel, conditions = self.mel[:count], self._conditions[:count]
        rounded = mel.to(conditions.dtype)
        x = torch.cat([torch.cat([rounded, conditions], 1), F.pad(rounded, (0, conditions.shape[1]))])
        view = FlowView.of(pages, window, self._columns[: pages.shape[1] * PAGE] >= ends[:, None, :, None])
        velocities = self._model.estimator(x.view(*frames.shape, -1), step, frames, view).float()
        for velocity, weight in zip(velocities.view(BRANCHES, count, -1), weights, strict=True):
            mel.addcmul_(velocity, weight)
