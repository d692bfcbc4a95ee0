"""Bytes become text here: by their byte order mark, or else as UTF-8 or as the encoding that the user names."""

import io
from pathlib import Path
from typing import TextIO

from w3lib.encoding import read_bom

from npu_tts.errors import InputError


def decode(data: bytes, source: object, encoding: str | None = None, advice: str = "Save it as UTF-8.") -> str:
    """`source` names the file in an error. Nothing is guessed, since a wrong guess would speak the wrong text."""
    marked, mark = read_bom(data)
    encoding, data = marked or encoding or "utf-8", data.removeprefix(mark or b"")
    try:
        return data.decode(encoding)
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"Line {line} of {source} is not {encoding}. {advice}") from None


def open_text(path: Path) -> TextIO:
    """The same for a file that is too large to hold. Line ends are kept, and a bad byte raises UnicodeDecodeError."""
    file = path.open("rb")
    marked, mark = read_bom(file.peek(4))
    file.read(len(mark or b""))
    return io.TextIOWrapper(file, marked or "utf-8", newline="")
