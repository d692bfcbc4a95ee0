"""Faults that a card may have, to be switched on in a dry run. Reading them needs no torch."""

import os
import re
from dataclasses import dataclass

from npu_tts.errors import InputError
from npu_tts.platform.host import FAULTS_VARIABLE

VARIABLE = FAULTS_VARIABLE
CAPTURE, REPLAY, ATTENTION = "capture", "replay", "attention"
_OF_KEYS = ("drop", "leak")  # the kinds that strike in ATTENTION, which is every vendor's kernel for it
_ATTENTION_PLACES = (ATTENTION, *(f"{ATTENTION}.{part}" for part in ("mask", "decode", "prefill")))
KINDS = ("wrong", "exception", "hang", "crash", "kill", "memory", "refuse", "streams", *_OF_KEYS)


@dataclass(frozen=True)
class Fault:
    kind: str
    place: str  # an operator, `triton`, `triton.OPERATOR`, CAPTURE, REPLAY, or ATTENTION or a part of it
    size: int  # from which it strikes: an operator's rows, a replay's steps, the graphs held at a capture, or a key

    def hits(self, place: str, size: int) -> bool:
        return self.place in (place, place.partition(".")[0]) and size >= self.size


def parse(text: str) -> Fault:
    """KIND[:PLACE][@SIZE]"""
    match = re.fullmatch(r"(\w+)(?::([\w.]+))?(?:@(\d{1,9}))?", text.strip())
    if not match or match[1] not in KINDS:
        raise InputError(f"{text!r} is not a fault. Write KIND[:PLACE][@SIZE], with one of: {', '.join(KINDS)}.")
    kind, place = match[1], match[2] or CAPTURE
    if (kind, place) in (("wrong", CAPTURE), ("refuse", REPLAY)) or (kind == "streams" and place != CAPTURE):
        raise InputError(f"The fault {kind} cannot happen in {place}. Examples: wrong:npu_swiglu, refuse, streams@4.")
    if (kind in _OF_KEYS) != (place in _ATTENTION_PLACES):
        raise InputError(f"The faults drop and leak, and no other, happen in one of: {', '.join(_ATTENTION_PLACES)}.")
    return Fault(kind, place, int(match[3] or 0))


def switched_on() -> list[Fault]:
    return [parse(text) for text in os.environ.get(VARIABLE, "").split(",") if text.strip()]
