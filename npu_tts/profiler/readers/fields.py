"""Turns the fields of trace events into rows. A whole column converts several times faster than its values do alone."""

import re
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from npu_tts.profiler.capture import NONE, Rows

Converter = Callable[[list[Any]], np.ndarray]


def number(value: Any) -> int:
    """An id as an int64. Their encoding has changed between releases, so any that is not a plain number is hashed."""
    if value in (None, "N/A"):
        return NONE
    return int(value) if re.fullmatch(r"-?[0-9]{1,18}", str(value)) else hash(str(value))


def integers(values: list[int]) -> np.ndarray:
    return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)  # this is faster than np.array


def numbers(values: list[Any]) -> np.ndarray:
    with suppress(struct.error):
        if (plain := integers(values)).max() < 10**18:
            return plain
    texts = ["N/A" if value is None else str(value) for value in values]
    parsed = {text: number(text) for text in set(texts)}
    return integers([parsed[text] for text in texts])


def durations(microseconds: list[float]) -> np.ndarray:
    lengths = np.array(microseconds) * 1000
    if not (abs(lengths) < 1e17).all():
        raise ValueError("a duration is not a time")
    return np.rint(lengths.clip(min=0)).astype(np.int64)  # torch gives -1 to what never ended


class Fields:
    """Each event extends `waiting` by one field for each column. The field for `end` is the event's duration."""

    def __init__(self, dtype: np.dtype, *converters: Converter) -> None:
        self._rows, self._converters = Rows(dtype), converters
        self.waiting: list[Any] = []

    def convert(self, least: int) -> None:
        """Converts the fields that wait, if they make at least `least` rows."""
        width = len(self._converters)
        if len(self.waiting) >= least * width:
            found = [convert(self.waiting[place::width]) for place, convert in enumerate(self._converters)]
            self._rows.add_columns(*found)
            self.waiting.clear()

    def done(self) -> np.ndarray:
        rows = self._rows.done()
        if "end" in (rows.dtype.names or ()):
            rows["end"] += rows["start"]
        return rows
