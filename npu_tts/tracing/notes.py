"""Notes are facts that a recording holds about itself. Each is a range's name, or a line in a file beside it.

An `engine` note has `Engine.facts()`. A `step` note has the frames and audio of one step. A `run` note has the times
that the recorder measured.
"""

import json
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from npu_tts.errors import InputError
from npu_tts.platform.text import decode

VERSION = 1
PREFIX = f"npu-tts-note-{VERSION}:"
FILE = "npu-tts.jsonl"

Note = tuple[str, dict[str, Any]]


def as_name(kind: str, facts: dict[str, Any]) -> str:
    """The JSON is URL-quoted, because torch's export does not escape a name."""
    return f"{PREFIX}{kind}:{quote(json.dumps(facts, separators=(',', ':')), safe=':,{}[] ')}"


def from_name(name: str) -> Note | None:
    """Returns None if the name is not a complete note."""
    kind, _, text = name.removeprefix(PREFIX).partition(":")
    try:
        facts = json.loads(unquote(text)) if name.startswith(PREFIX) else None
    except (ValueError, RecursionError):
        return None
    return (kind, facts) if isinstance(facts, dict) else None


def append(folder: Path, kind: str, facts: dict[str, Any]) -> None:
    with (folder / FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps({"version": VERSION, "kind": kind, "facts": facts}) + "\n")


def read_file(path: Path) -> list[Note]:
    try:
        lines = [json.loads(line) for line in decode(path.read_bytes(), path).splitlines() if line.strip()]
        if all(line["version"] == VERSION for line in lines):
            return [(str(line["kind"]), dict(line["facts"])) for line in lines]
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise InputError(f"{path} is damaged, or is from a newer release of npu-tts.")
