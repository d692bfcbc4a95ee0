"""Bytes become text here: by their byte order mark, or else as UTF-8 or as the encoding that the user names."""

import gzip
import io
from typing import TextIO

from charset_normalizer.utils import identify_sig_or_bom

from npu_tts.errors import InputError


def decode(data: bytes, source: object, encoding: str | None = None, advice: str = "Save it as UTF-8.") -> str:
    """`source` names the file in an error. Nothing is guessed, since a wrong guess would speak the wrong text."""
    marked, _ = identify_sig_or_bom(data)
    encoding = (marked or encoding or "utf-8").replace("_", "-")
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"Line {line} of {source} is not {encoding}. {advice}") from None


def open_text(file: io.BufferedReader | gzip.GzipFile, errors: str = "strict") -> TextIO:
    """The same for a file that is too large to hold. Line ends are kept, and `errors` is as for `open`."""
    marked, _ = identify_sig_or_bom(file.peek(4))
    return io.TextIOWrapper(file, "utf-8-sig" if marked in (None, "utf_8") else marked, errors, newline="")
