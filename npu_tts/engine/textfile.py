"""Reading a file of texts, one to a line."""

import codecs
import re
from pathlib import Path

from npu_tts.errors import InputError

MAX_BYTES = 64 << 20
_MARKS = {  # UTF-32's mark starts with UTF-16's, so it goes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_INVISIBLE = "\ufeff\u200b"


def read_lines(path: Path, encoding: str | None = None) -> list[tuple[int, str]]:
    """Each line that is not blank, with its line number. With no `encoding`: what a byte order mark says, or UTF-8."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB. Split it.")
    encoding = encoding or next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    advice = "Save it as UTF-8, or name its encoding, as in --encoding gbk."
    try:
        text = data.decode(encoding)
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"Line {line} of {path} is not {encoding}. {advice}") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not {encoding} text. {advice}")
    stripped = (line.strip().strip(_INVISIBLE).strip() for line in re.split(r"\r\n|\r|\n", text))
    lines = [(number, line) for number, line in enumerate(stripped, 1) if line]
    if not lines:
        raise InputError(f"{path} holds no text.")
    return lines
