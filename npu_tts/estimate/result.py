"""The answer of an estimate, as JSON. docs/estimate.md lists its keys."""

import math
from statistics import NormalDist
from typing import TYPE_CHECKING

from npu_tts.bench import sweep
from npu_tts.bench.traces import Json
from npu_tts.costmodel.ranges import ENDS, Range
from npu_tts.estimate.spec import EstimateSpec
from npu_tts.options import Options
from npu_tts.platform.chips import parse_chip
from npu_tts.tracing import facts

if TYPE_CHECKING:
    from npu_tts.engine.engine import Engine

FORMAT_VERSION = 1
ESTIMATE = "estimate"  # its evidence level
_COVERED = 0.95  # the share of the time in which the cards must serve all who talk
# What CANN's runtime and its kernels' workspaces add to torch's own memory, in GiB. It is a guess.
_UNSEEN_GIB = Range(0.3, 1, 3)
_FIGURES = {"rtf": ("rtf", 1), "first_packet_ms": ("first_packet_s", 1000), "gap_ms": ("gap_s", 1000)}


def level(ends: list[Json], limits: sweep.SweepSettings) -> Json:
    """One load. `ends` has its figures from `bench`, at each end of the range."""
    found: Json = {"streams": ends[0]["streams"]}
    for name, (key, unit) in _FIGURES.items():
        for statistic, suffix in (("median", ""), ("p95", "_p95")):
            found[name + suffix] = Range(*(unit * end[key][statistic] for end in ends)).as_json(4)
    return found | {"misses": {name: limits.misses(end) for name, end in zip(ENDS, ends, strict=True)}}


def judged(levels: list[Json], end: str) -> list[Json]:
    """The loads as `bench` would judge them, if the times were at this end of the range."""
    return [{"streams": each["streams"], "misses": each["misses"][end]} for each in levels]


def answer(
    spec: EstimateSpec, engine: "Engine", options: Options, runs: dict[str, dict[int, Json]], memory_bytes: int
) -> Json:
    """`runs` has the loads by the end of the range that the scheduler saw. What holds in any of them counts."""
    levels = [*runs["mid"].values()]
    chip, described = parse_chip(spec.chip), levels[0]
    held = sorted(max(sweep.bounds(judged(each, end))[0] for each in (levels, [*runs[end].values()])) for end in ENDS)
    return {
        "version": FORMAT_VERSION,
        "evidence": ESTIMATE,
        "model": spec.model,
        "chip": chip.name,
        "options": {name: getattr(options, name) for name in ("dtype", "batch_size", "max_length", "int8")},
        "frame_audio_ms": 1000 * engine.frame_samples / engine.sample_rate,
        "at_streams": described["streams"],
        **{key: described[key] for key in ("frame_ms", "stages", "rtf", "first_packet_ms", "per_frame")},
        "memory_gib": Range(*(memory_bytes / 2**30 + unseen for unseen in _UNSEEN_GIB)).as_json(1),
        "card_gib": chip.memory_gib,
        "streams": None if spec.limits.concurrency else dict(zip(ENDS, held, strict=True)),
        "limits": {"first_packet_ms": 1000 * spec.limits.max_first_packet_s, "gap_ms": 1000 * spec.limits.max_gap_s},
        "levels": sorted(levels, key=lambda each: each["streams"]),
        "host": facts.of_host()["processor"],
    }


def talking(callers: int, talk_ratio: float) -> int:
    """The callers who are spoken to at one moment, in all but the busiest 5% of the time. Each is independent."""
    mean, spread = callers * talk_ratio, math.sqrt(callers * talk_ratio * (1 - talk_ratio))
    return min(callers, math.ceil(mean + NormalDist().inv_cdf(_COVERED) * spread))


def with_cards(found: Json, callers: int, talk_ratio: float) -> Json:
    """`cards` is None if one stream alone misses the limits. So is its high end, if that is so only at the slow end."""
    streams = talking(callers, talk_ratio)
    needed = [math.ceil(streams / held) if (held := found["streams"][end]) else None for end in ENDS[::-1]]
    cards = dict(zip(ENDS, needed, strict=True)) if needed[1] else None
    return found | {"callers": callers, "talk_ratio": talk_ratio, "talking": streams, "cards": cards}
