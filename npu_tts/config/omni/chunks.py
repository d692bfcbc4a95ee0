"""Computes whether each chunk of a stream is ready before the audio ahead of it has finished playing."""

from collections.abc import Mapping, Sequence
from typing import Any

from npu_tts.config.omni.schema import CHUNK_KEYS

STEADY = 25  # upstream's chunk size, in frames
CONTEXT = 72  # the window of the codec's attention, in frames
# Stock was reported at RTF 0.53 for one stream on a 910B3 (vllm-omni PR 5608), so chunks must allow about that RTF.
NEEDED_RTF = 0.5
PLANNED_RTF = 0.75


def max_rtf(sizes: Sequence[int]) -> float:
    """The highest RTF at which each chunk is ready before those ahead of it have played."""
    return min([1.0, *(sum(sizes[:n]) / sum(sizes[1 : n + 1]) for n in range(1, len(sizes)))])


def ramp(first: int = 4) -> list[int]:
    """The chunk sizes that grow fastest to the steady size, and still leave no gap at the planned RTF."""
    sizes = [first]
    while sizes[-1] < STEADY:
        sizes.append(max(size for size in range(1, STEADY + 1) if max_rtf([*sizes, size]) >= PLANNED_RTF))
    return sizes


def parse_ramp(value: Any) -> list[int] | None:
    """Parse a ramp as upstream does. Return None for a value that upstream ignores."""
    try:
        sizes = [int(size) for size in (value.split(",") if isinstance(value, str) else value)]
    except (TypeError, ValueError, OverflowError):
        return None
    return sizes if 2 <= len(sizes) <= 1000 and min(sizes) > 0 and max(sizes) < 2**31 else None


def schedule(extra: Mapping[str, Any], release: int) -> tuple[str, list[int]] | None:
    """The key that decides the chunk sizes of a single stream, and those sizes. None means that they are adaptive."""
    read = {key: extra[key] for key, releases in CHUNK_KEYS.items() if key in extra and release in releases}
    steady = read.get("codec_chunk_frames", STEADY)
    if read.get("codec_chunk_adaptive"):
        return None
    if sizes := parse_ramp(read.get("codec_chunk_ramp")):
        return "codec_chunk_ramp", [*sizes, steady]
    if release < 18:
        return "codec_chunk_frames", [steady, steady]
    if release < 22:  # chunks of two frames, until a steady one has been made
        return "codec_chunk_frames", [*[2] * min((steady - 1) // 2, 1000), steady]
    return "initial_codec_chunk_frames", [min(read.get("initial_codec_chunk_frames") or 2, steady), steady]
