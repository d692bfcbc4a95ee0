"""Reads a file that has one text on each line."""

import re
from pathlib import Path

from npu_tts.errors import InputError
from npu_tts.platform.text import decode

MAX_BYTES = 64 << 20
_INVISIBLE = "\ufeff\u200b\x1a"  # the last is the end-of-file mark of DOS
_CONTROL = re.compile("[\x00-\x08\x0e-\x1b]")
_ADVICE = "Save it as UTF-8, or name its encoding, as in --encoding gbk, big5, cp1252 or utf-16-le."


def read_lines(path: Path, encoding: str | None = None) -> list[tuple[int, str]]:
    """Returns each line that is not blank, with its line number."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB. Split it.")
    text = decode(data, path, encoding, _ADVICE).replace("\xa0", " ")  # a no-break space is a rare token to a model
    stripped = (line.strip().strip(_INVISIBLE).strip() for line in re.split(r"\r\n|\r|\n", text))
    lines = [(number, line) for number, line in enumerate(stripped, 1) if line]
    for number, line in lines:
        if found := _CONTROL.search(line):  # a colour code, or another encoding whose bytes are also valid UTF-8
            name = "NUL" if found[0] == "\0" else repr(found[0])
            raise InputError(f"Line {number} of {path} holds the control character {name}. Remove it. {_ADVICE}")
    if not lines:
        raise InputError(f"{path} holds no text.")
    return lines
