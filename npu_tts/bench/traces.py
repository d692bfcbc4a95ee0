"""Records when each request's audio arrives, and computes the figures of a load. All times are in seconds."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Json = dict[str, Any]

SENTENCE_SECONDS = 4  # of a voice agent's usual sentence
AUDIBLE_GAP = 0.1  # the limit in vLLM-Omni's own benchmark, so that "continuity" means the same


@dataclass(eq=False)
class RequestTrace:
    index: int  # within its load. It picks the text and the seed
    sent: float
    packets: list[tuple[float, float]] = field(default_factory=list)  # when each arrived, and how long it plays
    ended: float | None = None
    error: str | None = None

    def gaps(self) -> list[float]:
        """The silences of a player that starts with the first packet and pauses whenever its buffer is empty."""
        gaps, buffer_ends = [], self.packets[0][0]
        for arrived, length in self.packets:
            if arrived > buffer_ends:
                gaps.append(arrived - buffer_ends)
            buffer_ends = max(buffer_ends, arrived) + length
        return gaps

    def figures(self) -> Json:
        """The figures of a request that ended without an error."""
        assert self.ended is not None
        audio, gaps = sum(length for _, length in self.packets), self.gaps()
        return {
            "audio_s": audio,
            "rtf": (self.ended - self.sent) / audio,
            "first_packet_s": self.packets[0][0] - self.sent,
            "gaps": len(gaps),
            "gap_s": sum(gaps, 0.0),
        }


def _spread(values: Sequence[float]) -> Json | None:
    """The p95 is one of the values, not an interpolation. With fewer than 20 values it is the worst one."""
    if not values:
        return None
    p95 = np.percentile(values, 95, method="inverted_cdf")
    return {"median": float(np.median(values)), "p95": float(p95), "max": max(values)}


@dataclass(frozen=True)
class Pace:
    """When a client sends its next request. By default it does so as its last one ends."""

    arrival_rate: float | None = None  # requests a second over all clients, at random times
    talk_ratio: float | None = None  # a client plays each reply, and then is silent so that it talks for this share


class Load:
    """`streams` clients, each with at most one request at a time.

    After the first `skip` requests, `count` are measured. The clients keep sending until those have ended. Otherwise
    the last ones would have the device to themselves.
    """

    def __init__(
        self,
        streams: int,
        count: int,
        advance: Callable[[], object] = lambda: None,
        clock: Callable[[], float] = time.perf_counter,
        pace: Pace | None = None,
        skip: int = 0,
    ) -> None:
        self.streams, self.count, self.skip, self._pace = streams, count, skip, pace or Pace()
        self._random, self._arrival = random.Random(0), 0.0
        self.traces: list[RequestTrace] = []
        self._advance, self.clock, self._left = advance, clock, count

    @property
    def done(self) -> bool:
        return not self._left

    @property
    def errors(self) -> list[str]:
        return [trace.error for trace in self.traces if trace.error]

    def due(self, last: RequestTrace | None) -> float:
        """When the client whose last request that was sends its next one. 0 means at once."""
        if rate := self._pace.arrival_rate:
            self._arrival = (self._arrival or self.clock()) + self._random.expovariate(rate)
            return self._arrival
        if not (ratio := self._pace.talk_ratio):
            return 0
        if last is None or not last.packets:  # callers do not all begin at one moment
            return self.clock() + self._random.random() * SENTENCE_SECONDS / ratio
        played = sum(length for _, length in last.packets)
        return max(self.clock(), last.packets[0][0] + sum(last.gaps()) + played / ratio)

    def send(self, due: float = 0) -> RequestTrace:
        """A request's times count from when it was `due`, even if no client was free then."""
        self.traces.append(RequestTrace(len(self.traces), due or self.clock()))
        return self.traces[-1]

    def receive(self, trace: RequestTrace, seconds: float) -> None:
        if seconds:
            trace.packets.append((self.clock(), seconds))

    def end(self, trace: RequestTrace, error: str | None = None) -> None:
        trace.ended, trace.error = self.clock(), error or (None if trace.packets else "The reply held no audio.")
        if 0 <= trace.index - self.skip < self.count:
            self._left -= 1
            self._advance()

    def figures(self) -> Json:
        """Failed requests add to `failed` and to nothing else."""
        measured = self.traces[self.skip : self.skip + self.count]
        start, end = min(trace.sent for trace in measured), max(trace.ended or 0 for trace in measured)
        audio = sum(length for t in self.traces if not t.error for at, length in t.packets if start < at <= end)
        rows = [{"index": trace.index, **trace.figures()} for trace in measured if not trace.error]
        return {
            "streams": self.streams,
            "failed": len(self.errors),
            "errors": list(dict.fromkeys(self.errors)),
            "wall_s": end - start,
            "throughput": audio / (end - start),
            **{key: _spread([row[key] for row in rows]) for key in ("rtf", "first_packet_s", "gap_s")},
            "continuity": sum(row["gap_s"] <= AUDIBLE_GAP for row in rows) / len(rows) if rows else None,
            "requests": rows,
        }
