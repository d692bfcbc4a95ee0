"""A config that npu-tts wrote, with the reason for each choice."""

import functools
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from npu_tts.config.document import one_line

FORMAT_VERSION = 1
PROFILES = ("latency", "throughput", "safe")

_scalar = functools.lru_cache(typed=True)(one_line)  # PyYAML builds a new emitter for each call


@dataclass(frozen=True)
class Choice:
    """A value in a config's tree, and the reason for it."""

    value: Any
    reason: str


@dataclass(frozen=True)
class Resolution:
    title: str
    tree: dict[str, Any]
    pipeline: str  # "ours", "stock" or "sglang-omni"
    command: str  # the command that serves this config after it is saved as FILE
    notes: tuple[str, ...] = ()

    @property
    def config(self) -> dict[str, Any]:
        return _bare(self.tree)

    @property
    def choices(self) -> list[dict[str, Any]]:
        return [{"key": key, "value": _bare(why), "reason": why.reason} for key, why in _reasons(self.tree, "")]

    @property
    def yaml(self) -> str:
        """The config as YAML, with the reasons as comments."""
        header = [line for text in (self.title, *self.notes, f"Serve: {self.command}") for line in _comment(text)]
        return "\n".join([*header, *_lines(self.tree), ""])

    def as_json(self) -> dict[str, Any]:
        keys = "pipeline", "command", "notes", "config", "choices", "yaml"
        return {"version": FORMAT_VERSION} | {key: getattr(self, key) for key in keys}


def _bare(value: Any) -> Any:
    if isinstance(value, Choice):
        return _bare(value.value)
    if isinstance(value, dict):
        return {key: _bare(item) for key, item in value.items()}
    return [_bare(item) for item in value] if isinstance(value, list) else value


def _reasons(value: Any, path: str) -> Iterator[tuple[str, Choice]]:
    if isinstance(value, Choice):
        yield path, value
        value = value.value
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _reasons(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _reasons(item, f"{path}[{index}]")


def _comment(text: str) -> list[str]:
    """`text` may hold a user's path. Its line breaks become spaces, so that they cannot end the comment."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return [f"# {line}" for line in textwrap.wrap(text, 110, break_long_words=False, break_on_hyphens=False)]


def _lines(tree: dict[str, Any]) -> Iterator[str]:
    for key, value in tree.items():
        if isinstance(value, Choice):
            yield from _comment(value.reason)
            value = value.value
        if value and isinstance(value, dict):
            yield f"{_scalar(key)}:"
            yield from (f"  {line}" for line in _lines(value))
        elif value and isinstance(value, list) and all(item and isinstance(item, dict) for item in value):
            yield f"{_scalar(key)}:"
            for item in value:
                lines = list(_lines(item))
                first = next(index for index, line in enumerate(lines) if not line.startswith("#"))
                yield from (f"  {'-' if index == first else ' '} {line}" for index, line in enumerate(lines))
        else:
            yield f"{_scalar(key)}: {one_line(_bare(value)) if isinstance(value, list | dict) else _scalar(value)}"
