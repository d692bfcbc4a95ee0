"""When each sentence of a speech is heard, and that list as SRT or WebVTT."""

import html
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from npu_tts.errors import InputError

KINDS = ("srt", "vtt")
_SRT_MARKUP = re.compile(r"(?<=<)(?=[/a-zA-Z])|(?<=\{)(?=\\)|(?<=--)(?=>)")
_HEADINGS = re.compile(r"\AWEBVTT\n|^\d{1,9}\n[\d:,.]{12,16} --> [\d:,.]{12,16}$", re.M)


class Segment(NamedTuple):
    text: str  # as it was written
    start: float  # in seconds
    end: float


def segments_of(texts: Sequence[str], ends: Iterable[float], start: float = 0.0) -> list[Segment]:
    """`ends` has a time for each pass that was spoken. A pass with no text belongs to the next one that has some."""
    segments, ends = [], list(ends)
    for number, (text, end) in enumerate(zip(texts, ends, strict=False), 1):
        if number == len(ends) and not text:  # a limit has ended the speech inside this sentence
            text = next(filter(None, texts[number:]), "")
        if text and end > start:
            segments.append(Segment(text.strip(), start, end))
            start = end
    return segments


def kind_of(path: str | os.PathLike[str]) -> str:
    if (kind := Path(path).suffix.lower()[1:]) not in KINDS:
        raise InputError(f"Subtitles are written as SRT or WebVTT, so {path} must end in .srt or .vtt.")
    return kind


def _time(seconds: float, kind: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    time = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
    return time.replace(".", ",") if kind == "srt" else time


def _escaped(text: str, kind: str) -> str:
    """SRT has no escapes, so an invisible joiner keeps a player from taking the text for a tag or a time."""
    line = " ".join(text.split())
    return _SRT_MARKUP.sub("\u2060", line) if kind == "srt" else html.escape(line, quote=False)


def render(segments: Iterable[Segment], kind: str) -> str:
    cues = (
        f"{number}\n{_time(start, kind)} --> {_time(end, kind)}\n{_escaped(text, kind)}\n\n"
        for number, (text, start, end) in enumerate(segments, 1)
    )
    return "WEBVTT\n\n" * (kind == "vtt") + "".join(cues)


def are_of(text: str, path: Path) -> bool:
    """Whether the file holds cues of this text and nothing else. SRT has no place for a stamp."""
    wanted = _escaped(text, kind_of(path))
    with path.open(errors="replace", encoding="utf-8") as file:
        words, cues = _HEADINGS.subn("", file.read(64 * len(wanted) + 64))
    return bool(cues) and "".join(words.split()) == "".join(wanted.split())
