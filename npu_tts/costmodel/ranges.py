"""An estimate and its range."""

from collections.abc import Iterable
from typing import NamedTuple

ENDS = ("low", "mid", "high")


class Range(NamedTuple):
    """Errors are taken to be systematic, so the ends of a sum are the sums of the ends."""

    low: float
    mid: float
    high: float

    def times(self, factor: float) -> "Range":
        return Range(self.low * factor, self.mid * factor, self.high * factor)

    def minus(self, part: "Range") -> "Range":
        """What is left of a sum without one of its parts."""
        return Range(self.low - part.low, self.mid - part.mid, self.high - part.high)

    def as_json(self, digits: int = 3) -> dict[str, float]:
        return {end: round(value, digits) for end, value in zip(ENDS, self, strict=True)}


ZERO = Range(0, 0, 0)


def total(ranges: Iterable[Range]) -> Range:
    return Range(*map(sum, zip(ZERO, *ranges, strict=True)))


def figure(value: float) -> str:
    """Three significant digits, which is more than an estimate can claim."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def as_text(ends: dict[str, float], unit: str = "", factor: float = 1) -> str:
    """As in "11.6 ms (8.1 to 17.3)"."""
    low, mid, high = (figure(ends[end] * factor) for end in ENDS)
    return f"{mid}{f' {unit}' if unit else ''} ({low} to {high})"
