"""Chooses the loads to run, and finds the most streams that stay real time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from npu_tts.bench.traces import AUDIBLE_GAP, Json, Load, Pace
from npu_tts.bench.work import Backend
from npu_tts.errors import SynthesisError
from npu_tts.tracing import facts

MAX_STREAMS = 1024

# It takes a title and a number of requests, and yields a function to call when each request ends.
Progress = Callable[[str, int], AbstractContextManager[Callable[[], object]]]


@dataclass(frozen=True)
class SweepSettings:
    concurrency: tuple[int, ...] = ()  # if it is empty, a search finds the limit
    max_streams: int = 32  # where that search stops
    requests: int | None = None  # measured in each load
    warmup: int = 1  # unmeasured requests per stream before each load
    max_first_packet_s: float = 0.8
    max_gap_s: float = AUDIBLE_GAP
    arrival_rate: float | None = None  # as in `Pace`
    talk_ratio: float | None = None

    def count(self, streams: int) -> int:
        return max(self.requests, streams) if self.requests else max(16, 4 * streams)

    def misses(self, level: Json) -> list[str]:
        """The figures that keep a load from being real time. A queue shows as a late first packet."""
        limits = {"rtf": 1, "first_packet_s": self.max_first_packet_s, "gap_s": self.max_gap_s}
        late = [key for key, most in limits.items() if level[key] and level[key]["p95"] > most]
        return ["failed"] * bool(level["failed"]) + late


def bounds(levels: list[Json]) -> tuple[int, int | None]:
    """The most streams that were real time below the first miss, and the streams of that miss."""
    missed = min((level["streams"] for level in levels if level["misses"]), default=None)
    held = (level["streams"] for level in levels if missed is None or level["streams"] < missed)
    return max(held, default=0), missed


def search(levels: list[Json], most: int, precision: float = 0) -> Iterator[int]:
    """Doubles until a load misses, then halves the difference, until that is 1 or `precision` of the streams.

    The caller adds each load to `levels`.
    """
    while True:
        held, missed = bounds(levels)
        if held >= most or (missed is not None and missed - held <= max(1, precision * held)):
            return
        yield min(most, max(1, 2 * held)) if missed is None else (held + missed) // 2


def _quiet(title: str, count: int) -> AbstractContextManager[Callable[[], object]]:
    return nullcontext(lambda: None)


def measure(backend: Backend, settings: SweepSettings, progress: Progress = _quiet) -> Iterator[Json]:
    """Yields the results so far after each load, so that an interrupt loses no finished load."""

    def serve(title: str, streams: int, count: int, pace: Pace | None = None) -> Load:
        with progress(title, count) as advance:
            backend.serve(load := Load(streams, count, advance, pace=pace))
        return load

    run, levels = backend.facts(), list[Json]()
    judged = run["evidence"] != facts.DRY_RUN  # a dry run's times are not a card's
    cold = serve("Cold request", 1, 1)
    if cold.errors:
        raise SynthesisError(f"The first request failed: {cold.errors[0]}")
    run |= {"arrival_rate": settings.arrival_rate, "talk_ratio": settings.talk_ratio}
    run |= {"cold": cold.traces[0].figures(), "levels": [], "streams": None, "per_frame": None}
    yield run
    for streams in settings.concurrency or search(levels, settings.max_streams):
        # A server may compile or capture the first time that it sees a batch size.
        warming = serve(f"Warm-up at {streams}", streams, settings.warmup * streams).errors if settings.warmup else []
        pace = Pace(settings.arrival_rate, settings.talk_ratio)
        level = serve(f"Load of {streams}", streams, settings.count(streams), pace).figures()
        level |= {"failed": level["failed"] + len(warming), "errors": list(dict.fromkeys(warming + level["errors"]))}
        levels.append(level | {"misses": settings.misses(level)})
        shown = levels if judged else [level | {"misses": None} for level in levels]
        run |= {"levels": sorted(shown, key=lambda level: level["streams"])}
        yield run
    if judged and not settings.arrival_rate:
        run["streams"] = dict(zip(("held", "missed"), bounds(levels), strict=True))
    yield run | {"per_frame": backend.launches()}
