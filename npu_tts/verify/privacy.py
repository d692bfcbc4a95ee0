"""Removes names and paths from a report.

No key of a report is meant to hold one. They can appear in text from other programs, such as a compiler's error.
"""

import getpass
import os
import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

# Other values are searched only if they hold a slash. Otherwise a user named "npu" would change the value of "device".
_FREE_TEXT = {"error", "note", "reason", "fallbacks", "triton", "system", "processor", "environment"}
OPENAI_WHISPER = re.compile(r"openai/whisper-(tiny|base|small|medium|large(-v\d)?(-turbo)?)")  # not a path
_BREAKS = r"""\s'"`<>()\[\],;"""
_REST = f"[^{_BREAKS}]*"
_PATTERNS = (
    (r"""'[^'\n/]*/[^'\n]*'|"[^"\n/]*/[^"\n]*\"""", "<path>"),  # a quoted path may hold spaces
    (rf"(?<![^{_BREAKS}])[^{_BREAKS}/]*/{_REST}", "<path>"),
    (r"\b\d{1,3}(\.\d{1,3}){3}\b", "<address>"),
)


def _names() -> dict[str, str]:
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    return names | {os.environ.get(variable, ""): "<user>" for variable in ("USER", "LOGNAME", "SUDO_USER")}


class Scrubber:
    """`paths` are the paths that the user gave. They are found even if they contain spaces."""

    def __init__(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        given = map(Path, (*paths, ".", os.environ.get("HOME", ".")))
        whole = {str(spelling) for path in given for spelling in (path.absolute(), path.resolve())}
        known = [(re.escape(path) + _REST, "<path>") for path in sorted(whole - {"/"}, key=len, reverse=True)]
        names = _names()
        words = [
            (rf"(?<![a-z0-9<]){re.escape(name)}(?![a-z0-9])", names[name])
            for name in sorted(filter(None, names), key=len, reverse=True)
        ]
        self._rules = [(re.compile(rule, re.IGNORECASE), mark) for rule, mark in (*known, *_PATTERNS, *words)]

    def __call__(self, value: Any, free: bool = False) -> Any:
        """Return a copy of a JSON value, without names and paths. `free` says that the value is free text."""
        if isinstance(value, dict):
            return {key: self(item, free or key in _FREE_TEXT) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item, free) for item in value]
        if isinstance(value, str) and (free or "/" in value) and not OPENAI_WHISPER.fullmatch(value):
            for rule, mark in self._rules:
                value = rule.sub(mark, value)
        return value
