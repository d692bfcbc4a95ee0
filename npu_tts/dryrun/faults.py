"""Parses the faults that `--fault` asks for. This module needs no torch."""

import os
import re
from dataclasses import dataclass

from npu_tts.errors import InputError
from npu_tts.platform.host import FAULTS_VARIABLE

CAPTURE, REPLAY, ATTENTION = "capture", "replay", "attention"
ND, NZ, STATIC, SUPER = (
    "nd",
    "nz",
    "static",
    "super",
)  # for `slow`: a matmul by its weight's layout, or compiled kernels
_OF_KEYS = ("drop", "leak")  # these happen in ATTENTION, which stands for all of CANN's attention kernels
_ATTENTION_PLACES = (ATTENTION, *(f"{ATTENTION}.{part}" for part in ("mask", "decode", "prefill")))
KINDS = ("wrong", "slow", "exception", "hang", "crash", "kill", "memory", "refuse", "streams", *_OF_KEYS)


@dataclass(frozen=True)
class Fault:
    kind: str
    place: str  # an operator, `triton`, `triton.OPERATOR`, CAPTURE, REPLAY, or ATTENTION or a part of it
    size: int  # the least size at which it happens: an operator's rows, a replay's steps, the graphs held, or a key

    def hits(self, place: str, size: int) -> bool:
        return self.place in (place, place.partition(".")[0]) and size >= self.size


def parse(text: str) -> Fault:
    """Parses KIND[:PLACE][@SIZE]."""
    match = re.fullmatch(r"(\w+)(?::([\w.]+))?(?:@(\d{1,9}))?", text.strip())
    if not match or match[1] not in KINDS:
        raise InputError(f"{text!r} is not a fault. Write KIND[:PLACE][@SIZE], with one of: {', '.join(KINDS)}.")
    kind, place = match[1], match[2] or CAPTURE
    if (kind, place) in (("wrong", CAPTURE), ("slow", CAPTURE), ("refuse", REPLAY)) or (
        kind == "streams" and place != CAPTURE
    ):
        raise InputError(f"The fault {kind} cannot happen in {place}. Examples: wrong:npu_swiglu, refuse, streams@4.")
    if (kind in _OF_KEYS) != (place in _ATTENTION_PLACES):
        raise InputError(f"The faults drop and leak, and no other, happen in one of: {', '.join(_ATTENTION_PLACES)}.")
    return Fault(kind, place, int(match[3] or 0))


def switched_on() -> list[Fault]:
    return [parse(text) for text in os.environ.get(FAULTS_VARIABLE, "").split(",") if text.strip()]
