"""A user's dictionary: words, and what is spoken in their place."""

import csv
import json
import os
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from npu_tts.engine.textfile import read_lines
from npu_tts.errors import InputError

MAX_ENTRIES, MAX_WORD, MAX_REPLACEMENT = 100_000, 100, 1000
_SEPARATORS = "\t=,;"
_HEADINGS = (  # of the two columns
    ("word", "term", "from", "词", "词语", "原词"),
    ("replacement", "pronunciation", "reading", "to", "替换", "读音"),
)
_CONTROL = re.compile("[\x00-\x08\x0e-\x1f]")
_QUOTED = re.compile(r'\A"[^"]*"')
_MARK = re.compile(r"[^\w\s]")
Entry = tuple[str, Any, Any]  # its place, its word and its replacement


def _in_one_word(text: str, at: int) -> bool:
    """Whether both sides of `at` are letters of a script that puts spaces between its words, or digits."""
    return 0 < at < len(text) and all(each.isalnum() and each < "\u0e00" for each in text[at - 1 : at + 1])


class Dictionary:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        words: dict[str, str] = {}
        for place, word, replacement in entries:
            _check(place, word, replacement)
            if words.setdefault(word, replacement) != replacement:
                raise InputError(f"{place} replaces {word!r} again, and it already becomes {words[word]!r}.")
            if len(words) > MAX_ENTRIES:
                raise InputError(f"{place} is past the limit of {MAX_ENTRIES:,} entries.")
        self.words = ChainMap(words)
        self._firsts, self._lengths = {word[0] for word in words}, set(map(len, words))
        self._openings = tuple({word[: mark.end()] for word in words for mark in _MARK.finditer(word[:-1])})

    def __or__(self, other: "Dictionary") -> "Dictionary":
        """Both together. Where they have the same word, `other` decides."""
        both = Dictionary()
        both.words = ChainMap(*other.words.maps, *self.words.maps)
        both._firsts, both._lengths = self._firsts | other._firsts, self._lengths | other._lengths
        both._openings = self._openings + other._openings
        return both

    def may_continue(self, text: str) -> bool:
        """Whether the mark at the end of `text` may be inside a word, as in "Yahoo! Mail"."""
        return text.rstrip().endswith(self._openings)

    def split(self, text: str) -> Iterator[tuple[str, str]]:
        """Each stretch that holds no word, with the replacement of the word after it. The longest word wins."""
        lengths, start = sorted(self._lengths, reverse=True), 0
        for at in (at for at, character in enumerate(text) if character in self._firsts):
            if at < start or _in_one_word(text, at):
                continue
            found = (text[at : at + length] for length in lengths if not _in_one_word(text, at + length))
            if word := next(filter(self.words.__contains__, found), None):
                yield text[start:at], self.words[word]
                start = at + len(word)
        yield text[start:], ""


def _check(place: str, word: Any, replacement: Any) -> None:
    for name, value, most in (("word", word, MAX_WORD), ("replacement", replacement, MAX_REPLACEMENT)):
        if not isinstance(value, str) or not value.strip() or len(value) > most:
            raise InputError(f"{place} needs a {name} of 1 to {most:,} characters, and has {value!r:.120}.")
        if found := _CONTROL.search(value):
            raise InputError(f"{place} holds the control character {found[0]!r}. Remove it.")


def _table(path: Path, lines: list[tuple[int, str]]) -> Iterator[Entry]:
    """Two columns, or those that a header names. The first row shows what separates them."""
    lines = [(number, line) for number, line in lines if not line.startswith("# ") and line.strip(_SEPARATORS)]
    first = _QUOTED.sub("", lines[0][1]) if lines else ""
    separator = next((each for each in ("\t", "=", *first) if each in _SEPARATORS and each in first), "=")
    columns, width = [0, 1], 2
    for index, (number, line) in enumerate(lines):
        place = f"Line {number} of the dictionary {path}"
        try:
            (row,) = csv.reader([line.rstrip(separator)], delimiter=separator, skipinitialspace=True, strict=True)
        except csv.Error as error:
            raise InputError(f"{place} cannot be read ({error}). Check its quotation marks.") from None
        row = [cell.strip() for cell in row]
        if not index and (header := _columns(row)):
            columns, width = header, len(row)
        elif max(columns) < len(row) <= width:
            yield place, row[columns[0]], row[columns[1]]
        else:
            raise InputError(f"{place} must be a word, {separator!r} and its replacement, and is {line!r:.120}.")


def _columns(row: list[str]) -> list[int]:
    """Where a header has the words and the replacements. It is empty for any other row."""
    found = [[at for at, cell in enumerate(row) if cell.lower() in names][:1] for names in _HEADINGS]
    return found[0] + found[1] if all(found) else []


def _object(path: Path, lines: list[tuple[int, str]]) -> Iterator[Entry]:
    try:
        pairs = json.loads("\n".join(line for _, line in lines), object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        number = lines[error.lineno - 1][0]
        raise InputError(f"Line {number} of the dictionary {path} is not valid JSON: {error.msg}.") from None
    except (RecursionError, ValueError):
        pairs = None
    if not isinstance(pairs, tuple):
        raise InputError(f'The dictionary {path} must be one JSON object, as in {{"word": "replacement"}}.')
    return ((f"The entry {word!r:.120} of the dictionary {path}", word, replacement) for word, replacement in pairs)


@lru_cache(maxsize=8)
def _read(path: Path, *version: int) -> Dictionary:
    lines = read_lines(path, advice="Save it as UTF-8.")
    is_json = path.suffix.lower() == ".json" or lines[0][1].startswith("{")
    return Dictionary((_object if is_json else _table)(path, lines))


def open_dictionary(source: Any) -> Dictionary:
    """`source` is a mapping, the path of a file, or None. A file is read again only when it has changed."""
    if isinstance(source, Dictionary):
        return source
    if source is None or isinstance(source, Mapping):
        entries = (source or {}).items()
        return Dictionary((f"The entry {word!r:.120} of the dictionary", word, spoken) for word, spoken in entries)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"dictionary must map words to their replacements, or name a file. It is {source!r:.120}.")
    if not os.path.isfile(source):  # noqa: PTH113  # Path's raises on a name that is too long
        raise InputError(f"The dictionary {source} is not a file.")
    found = Path(source).stat()
    return _read(Path(source), found.st_ino, found.st_mtime_ns, found.st_size)
