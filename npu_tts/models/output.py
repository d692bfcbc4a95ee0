"""The forms in which a request may ask for its audio. The command line reads them too, so this imports no torch."""

from numbers import Integral, Real
from typing import Any

from npu_tts.errors import InputError

CONTAINERS = ("wav", "flac", "mp3", "ogg", "opus")
G711 = ("mulaw", "alaw")
RAW = ("pcm", *G711)  # samples with no header, so they can be streamed
FORMATS = (*CONTAINERS, *RAW)
PHONE_RATE = 8000  # the only rate of G.711
SLOWEST, FASTEST = 0.5, 2
LOWEST_RATE, HIGHEST_RATE = 8000, 192_000
_RATES = {
    **dict.fromkeys(G711, (PHONE_RATE,)),
    "mp3": (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000),
    "opus": (8000, 12000, 16000, 24000, 48000),
}


def check_speed(speed: Any) -> None:
    if isinstance(speed, bool) or not isinstance(speed, Real) or not SLOWEST <= float(speed) <= FASTEST:
        raise InputError(f"speed must be a number from {SLOWEST} to {FASTEST}, not {speed!r:.100}.")


def check_format(format: Any, sample_rate: Any = None) -> None:
    """None stands for the default of either."""
    if format is not None and format not in FORMATS:
        raise InputError(f"Unknown format {format!r:.100}. Use one of: {', '.join(FORMATS)}.")
    if sample_rate is None:
        return
    if not isinstance(sample_rate, Integral) or not LOWEST_RATE <= int(sample_rate) <= HIGHEST_RATE:
        raise InputError(
            f"sample_rate must be a whole number of hertz from {LOWEST_RATE} to {HIGHEST_RATE}, "
            f"not {sample_rate!r:.100}."
        )
    if sample_rate not in (rates := _RATES.get(format, (sample_rate,))):
        raise InputError(f"{format} has no sample rate of {sample_rate} Hz. It has: {', '.join(map(str, rates))}.")


def rate_for(format: str | None, rate: int) -> int:
    """The sample rate of audio that has `rate`, once it is in `format`. Opus lacks the rates of some models."""
    if format in G711:
        return PHONE_RATE
    return next((each for each in _RATES["opus"] if each >= rate), _RATES["opus"][-1]) if format == "opus" else rate
