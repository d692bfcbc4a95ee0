"""Reading a file of texts, one to a line."""

import re
from pathlib import Path

from npu_tts.engine.gbk import is_gbk
from npu_tts.errors import InputError
from npu_tts.platform.marks import marked_encoding

MAX_BYTES = 64 << 20
_INVISIBLE = "\ufeff\u200b\x1a"  # the last is the end mark of DOS
_CONTROL = re.compile("[\x01-\x08\x0e-\x1b]")


def _encoding_of(data: bytes) -> str:
    if marked := marked_encoding(data):
        return marked
    try:
        data.decode()
    except UnicodeDecodeError:
        return "gb18030" if is_gbk(data) else "utf-8"
    return "utf-8"


def read_lines(path: Path, encoding: str | None = None) -> list[tuple[int, str]]:
    """Each line that is not blank, with its line number. With no `encoding`: by its mark, or UTF-8, or GBK."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB. Split it.")
    encoding = encoding or _encoding_of(data)
    advice = "Save it as UTF-8, or name its encoding, as in --encoding gbk, big5, cp1252 or utf-16-le."
    try:
        text = data.decode(encoding)
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}.") from None
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"Line {number} of {path} is not {encoding}. {advice}") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not {encoding} text. {advice}")
    text = text.replace("\xa0", " ")  # the no-break space of a web page is a rare token to a model
    stripped = (line.strip().strip(_INVISIBLE).strip() for line in re.split(r"\r\n|\r|\n", text))
    lines = [(number, line) for number, line in enumerate(stripped, 1) if line]
    for number, line in lines:  # colour codes, or an encoding that passes for ASCII
        if found := _CONTROL.search(line):
            raise InputError(f"Line {number} of {path} holds the control character {found[0]!r}. Remove it. {advice}")
    if not lines:
        raise InputError(f"{path} holds no text.")
    return lines
