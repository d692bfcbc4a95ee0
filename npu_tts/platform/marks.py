"""Byte order marks, which editors on Windows put at the start of a text file."""

import codecs

_ENCODINGS = {  # UTF-32's mark starts with UTF-16's, so it goes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def marked_encoding(data: bytes) -> str | None:
    """The encoding that `data` names by its mark. Decoding drops the mark, except UTF-8's."""
    return next((name for mark, name in _ENCODINGS.items() if data.startswith(mark)), None)
