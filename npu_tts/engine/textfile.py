"""Reads a file that has one text on each line."""

import io
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from charset_normalizer.utils import identify_sig_or_bom

from npu_tts.errors import InputError

MAX_BYTES = 64 << 20  # of a file that is held in memory
MAX_LINE = 1 << 20  # characters, in a file that is not
_INVISIBLE = "\ufeff\u200b\x1a"  # the last is the end-of-file mark of DOS
_CONTROL = re.compile("[\x00-\x08\x0e-\x1b]")
_UNDECODED = re.compile("[\ud800-\udfff]")
ADVICE = "Save it as UTF-8, or name its encoding, as in --encoding gbk, big5, cp1252 or utf-16-le."


def encoding_of(start: bytes, encoding: str | None) -> str:
    """A byte order mark at the `start` decides. Nothing is guessed, since a wrong guess would speak the wrong text."""
    encoding = (identify_sig_or_bom(start)[0] or encoding or "utf-8").replace("_", "-")
    try:
        "".encode(encoding)
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}.") from None
    return encoding


def each_line(
    path: Path, encoding: str | None = None, advice: str = ADVICE, longest: int = MAX_LINE
) -> Iterator[tuple[int, str]]:
    """Yields each line that is not blank, with its line number. Only one line is in memory at a time."""
    empty = True
    with path.open("rb") as file:
        encoding = encoding_of(file.peek(4), encoding)
        text = io.TextIOWrapper(file, encoding, "surrogateescape")
        for number in count(1):
            try:
                line = text.readline(longest + 1)
            except UnicodeError:
                raise InputError(f"{path} is not {encoding}, from line {number} or soon after. {advice}") from None
            if not line:
                break
            if len(line) > longest:
                raise InputError(f"Line {number} of {path} has more than {longest:,} characters. Split it.")
            if _UNDECODED.search(line):
                raise InputError(f"Line {number} of {path} is not {encoding}. {advice}")
            # A no-break space is a rare token to a model.
            line = line.replace("\xa0", " ").strip().strip(_INVISIBLE).strip()
            if found := _CONTROL.search(line):  # a colour code, or another encoding whose bytes are also valid UTF-8
                name = "NUL" if found[0] == "\0" else repr(found[0])
                raise InputError(f"Line {number} of {path} holds the control character {name}. Remove it. {advice}")
            if line:
                empty = False
                yield number, line
    if empty:
        raise InputError(f"{path} holds no text.")


def read_lines(path: Path, encoding: str | None = None, advice: str = ADVICE) -> list[tuple[int, str]]:
    """All of `each_line` at once."""
    lines, size = [], path.stat().st_size
    read = 0  # a pipe has no size, so its characters are counted
    for number, line in each_line(path, encoding, advice, MAX_BYTES) if size <= MAX_BYTES else ():
        lines.append((number, line))
        if (read := read + len(line)) > MAX_BYTES:
            break
    if max(size, read) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB. Split it.")
    return lines
