"""Packs the frames that requests need into the fewest calls of a flow, and finds each frame's cell in the cache.

In a *packed* call a row is one block long, and a request takes as many rows as it needs. Every layer writes all rows
before it reads any, so that equals one long row. In any other call a row holds a whole request.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from npu_tts.ops import PAGE
from npu_tts.ops.contract import pieces

_PACKED_ROWS, _ROWS_A_SLOT = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64), 8
_SHORTEST, _MOST_FRAMES, _MOST_READ = 4 * PAGE, 1 << 12, 1 << 15  # the last two are over all rows of a call


class Shape(NamedTuple):
    batch: int
    frames: int  # that each row computes
    length: int  # the frames that each row's attention reads
    packed: bool


def shapes_for(batches: Sequence[int], block: int, most_frames: int) -> list[Shape]:
    """The shapes that get graphs, the cheapest first. `most_frames` is at most 4,096."""
    doubled = (_SHORTEST << power for power in range(most_frames.bit_length()))
    lengths = [*(length for length in doubled if length < most_frames), most_frames]
    every = [Shape(batch, length, length, False) for batch in batches for length in lengths]
    every += [
        Shape(n, block, length, True) for n in _PACKED_ROWS for length in lengths if n <= _ROWS_A_SLOT * batches[-1]
    ]
    kept = (
        each for each in every if each.batch * each.frames <= _MOST_FRAMES and each.batch * each.length <= _MOST_READ
    )
    return sorted(kept, key=lambda each: (each.batch * each.frames, each.length))


@dataclass(eq=False)
class Utterance:
    """One request's tokens on their way through the flow. Frames are mel frames, counted from the start of its clip."""

    prompt: Any
    tokens: list[int]  # the clip's, and then those that have been made
    first: int  # the frame at which the speech begins
    causal: bool  # each block attends only to itself and to earlier blocks
    keys: list[bytes]  # of the cache pages that hold only its clip
    dropped: list[int] = field(default_factory=list)  # the tokens that were made and left out
    complete: bool = False  # it has all its tokens
    cached: int | None = None  # the frames that are in its pages, or None if it has no pages
    solved: int = 0  # the frames that the flow has made
    waited: int = 0  # steps since it was complete
    most_ahead: float = 0.0  # the seconds that its listener had left after the last audio
    mel: list[np.ndarray] = field(default_factory=list)  # the frames whose audio has not come yet
    unchecked: bool = False  # its pages may hold NaN
    notes: Any = None  # the port's own


class Piece(NamedTuple):
    """Frames `start` to `stop` of a request. A piece with no `pages` begins at 0, and its values are not kept."""

    slot: int
    utterance: Utterance | None = None
    start: int = 0
    stop: int = 0
    pages: np.ndarray | None = None

    def rows(self, frames: int) -> "list[Piece]":
        """Each keeps the piece's `stop`, which its attention may read up to."""
        return [self._replace(start=start) for start in range(self.start, self.stop, frames)]


@dataclass
class Call:
    """`rows` has a piece for each row of `shape`. Those at its end may only pad the batch."""

    shape: Shape
    rows: list[Piece]

    def frames(self, before: int = 0) -> np.ndarray:
        """Each row's frames, after so many earlier ones: (batch, before + frames)."""
        return np.array([[row.start] for row in self.rows]) + np.arange(-before, self.shape.frames)

    def ends(self, block: int) -> np.ndarray:
        """For each frame, the first one that it may not attend to."""
        blocks = np.array([[block if row.utterance and row.utterance.causal else _MOST_FRAMES] for row in self.rows])
        return np.minimum((self.frames() // blocks + 1) * blocks, [[max(1, row.stop)] for row in self.rows])

    def addresses(
        self, scratch: int, span: int, lanes: int = 1, lane: int = 0, branch: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's pages, and the cells of its frames after those of the `span` before them.

        A table has its page of zeros, `scratch` pages, and then `lanes` pages for each page of the pool. The scratch
        pages take what is not kept. Each row has its own cells there, in each `branch` of a guided flow.
        """
        (batch, size, length, packed), frames = self.shape, self.frames(span)
        room, columns = size if packed else pieces(size, PAGE) * PAGE, np.arange(length // PAGE)
        first = PAGE + (branch * batch + np.arange(batch)[:, None]) * room
        pages = (first // PAGE + columns) * (not packed)
        for index, row in enumerate(self.rows):
            if row.pages is not None:
                pages[index] = 1 + scratch + row.pages[: len(columns)] * lanes + lane
        cells = np.take_along_axis(pages, (frames // PAGE).clip(0, len(columns) - 1), 1) * PAGE + frames % PAGE
        cells = np.where(frames >= [[row.stop] for row in self.rows], first + np.arange(-span, size), cells)
        return pages, np.where(frames < 0, 0, cells)


def pack(
    needed: Iterable[Piece], optional: Iterable[Piece], shapes: Sequence[Shape]
) -> list[tuple[Shape, list[Piece]]]:
    """An `optional` piece only joins a packed call that is made anyway."""

    def shape_of(members: list[Piece], packed: bool) -> Shape | None:
        if packed and any(each.pages is None for each in members):
            return None
        stop = max(each.stop for each in members)
        for shape in (shape for shape in shapes if shape.packed == packed and shape.length >= stop):
            if sum(pieces(each.stop - each.start, shape.frames) for each in members) <= shape.batch:
                return shape
        return None

    def added(piece: Piece, packed: bool) -> bool:
        members = next((members for members in calls[packed] if shape_of([*members, piece], packed)), None)
        if members:
            members.append(piece)
        return bool(members)

    calls: dict[bool, list[list[Piece]]] = {True: [], False: []}
    for piece in sorted(needed, key=lambda piece: -piece.stop):
        if not added(piece, packed := shape_of([piece], True) is not None):
            calls[packed].append([piece])
    for piece in optional:
        added(piece, True)
    return [(shape, each) for packed in calls for each in calls[packed] if (shape := shape_of(each, packed))]
