"""Packs the frames that requests need into the fewest calls of a flow, and finds each frame's cell in the cache."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from npu_tts.ops import PAGE
from npu_tts.ops.contract import pieces

_SHORT = (PAGE, 2 * PAGE)  # the frames of a call that continues a speech. Any longer call has as many as it reads
_MOST_FRAMES, _MOST_READ = 1 << 12, 1 << 14  # over all rows of a call


class Shape(NamedTuple):
    batch: int
    frames: int  # that each row computes
    length: int  # the frames that each row's attention reads


def shapes_for(batches: Sequence[int], most_frames: int) -> list[Shape]:
    """The shapes that get graphs, the cheapest first.

    They are few, because padding is cheap: a call's fixed cost is that of about 2,000 frames, by the cost model.
    """
    doubled = (4 * PAGE << power for power in range(most_frames.bit_length()))
    lengths = [*(length for length in doubled if length < most_frames), most_frames]
    every = (Shape(batch, frames, length) for batch in batches for length in lengths for frames in (*_SHORT, length))
    fitting = (each for each in every if each.batch * each.frames <= _MOST_FRAMES >= each.length)
    kept = {each for each in fitting if each.batch * each.length <= _MOST_READ}
    return sorted(kept, key=lambda each: (each.batch * each.frames, each.length, each.batch))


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
    """One row of a call: frames `start` to `stop`. One with no `pages` begins at 0, and its values are not kept."""

    slot: int
    utterance: Utterance | None = None
    start: int = 0
    stop: int = 0
    pages: np.ndarray | None = None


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

    def addresses(self, scratch: int, span: int, lanes: int = 1, lane: int = 0, branch: int = 0) -> Any:
        """Each row's pages, and the cells of its frames after those of the `span` before them.

        A table has its page of zeros, `scratch` pages, and then `lanes` pages for each page of the pool. A row's
        scratch pages take what is not kept. Each `branch` of a guided flow has its own.
        """
        batch, own, columns = self.shape.batch, pieces(self.shape.frames, PAGE), np.arange(self.shape.length // PAGE)
        first = 1 + (branch * batch + np.arange(batch)[:, None]) * own
        pages = first + columns.clip(max=own - 1)
        for index, row in enumerate(self.rows):
            if row.pages is not None:
                pages[index] = 1 + scratch + row.pages[: len(columns)] * lanes + lane
        frames = self.frames(span)
        cells = np.take_along_axis(pages, (frames // PAGE).clip(0, len(columns) - 1), 1) * PAGE + frames % PAGE
        padding = frames >= [[row.stop] for row in self.rows]
        cells = np.where(padding, first * PAGE + np.arange(-span, self.shape.frames), cells)
        return pages, np.where(frames < 0, 0, cells)


def pack(
    needed: Iterable[Piece], optional: Iterable[Piece], shapes: Sequence[Shape]
) -> list[tuple[Shape, list[Piece]]]:
    """An `optional` piece only joins a call that is made anyway."""

    def shape_of(rows: list[Piece]) -> Shape | None:
        least = len(rows), max(row.stop - row.start for row in rows), max(row.stop for row in rows)
        return next((shape for shape in shapes if all(a >= b for a, b in zip(shape, least, strict=True))), None)

    calls: list[list[Piece]] = []
    for piece in sorted(needed, key=lambda piece: piece.start - piece.stop):
        if (call := next((call for call in calls if shape_of([*call, piece])), None)) is None:
            calls.append(call := [])
        call.append(piece)
    for piece in optional:
        for call in calls:
            if (grown := shape_of([*call, piece])) and grown.frames <= _SHORT[-1]:
                call.append(piece)
                break
    return [(shape, call) for call in calls if (shape := shape_of(call))]
