"""Reads a YAML file and keeps the line of every key, within limits on size, nesting and aliases."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from npu_tts.errors import InputError
from npu_tts.platform.text import decode

MAX_BYTES = 256 << 10
MAX_DEPTH = 32
MAX_VALUES = 50_000  # counted after every alias is expanded

_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_MERGE = "tag:yaml.org,2002:merge"
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+")  # OmegaConf reads this as a number, and YAML 1.1 as a string


@dataclass(frozen=True)
class Place:
    """Where a value was set. If `line` is None, `file` names another source, such as the command line."""

    file: str
    line: int | None = None

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


class Section(dict[Any, Any]):
    """A mapping that knows where each of its keys was set."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.place = place
        self.places: dict[Any, Place] = {}
        self.templates: set[Any] = set()  # top-level keys that other parts of the file refer to

    @classmethod
    def of(cls, values: dict[Any, Any], place: Place) -> "Section":
        """Convert plain dicts, including nested ones. Every key gets the same place."""

        def convert(value: Any) -> Any:
            if type(value) is list:
                return list(map(convert, value))
            return cls.of(value, place) if type(value) is dict else value

        section = cls(place)
        for key, value in values.items():
            section.put(key, convert(value), place)
        return section

    def put(self, key: Any, value: Any, place: Place) -> None:
        self[key], self.places[key] = value, place

    def at(self, key: Any) -> Place:
        """The key's line, or this section's own if it lacks the key."""
        return self.places[key] if key in self else self.place

    def section(self, key: Any) -> "Section":
        """The mapping under `key`, or an empty one."""
        value = self.get(key)
        if value is None:
            return Section(self.at(key))
        if not isinstance(value, Section):
            raise InputError(f"{self.at(key)}: {key} must hold keys and values, not {shown(value)}.")
        return value

    def sections(self, key: Any) -> list["Section"]:
        """The list of mappings under `key`, or an empty one."""
        value = self.get(key) or []
        if not isinstance(value, list) or not all(isinstance(item, Section) for item in value):
            raise InputError(f"{self.at(key)}: {key} must be a list of entries, each starting with a dash.")
        return value

    def pick(self, keys: Iterable[Any]) -> "Section":
        picked = Section(self.place)
        picked.templates = self.templates
        for key in keys:
            if key in self:
                picked.put(key, self[key], self.places[key])
        return picked

    def without(self, *keys: Any) -> "Section":
        return self.pick(key for key in self if key not in keys)

    def under(self, over: "Section", deep: Iterable[Any] | bool = ()) -> "Section":
        """A copy with the values of `over` on top. Mappings under the `deep` keys, or under all, are merged too."""
        merged = self.pick(self)
        merged.templates = self.templates | over.templates
        for key, value in over.items():
            merges = deep if isinstance(deep, bool) else key in deep
            if merges and isinstance(value, Section) and isinstance(self.get(key), Section):
                value = self[key].under(value, deep=True)
            merged.put(key, value, over.places[key])
        return merged


def one_line(value: Any) -> str:
    """A value as YAML on one line."""
    style = '"' if isinstance(value, str) and not value.isprintable() else None
    text = yaml.safe_dump(value, default_flow_style=True, default_style=style, allow_unicode=True, width=MAX_BYTES)
    return text.removesuffix("\n...\n").strip()


def shown(value: Any) -> str:
    """A value as YAML, shortened to fit in a message."""
    text = one_line(plain(value))
    return text if len(text) <= 60 else f"{text[:57]}..."


def plain(value: Any) -> Any:
    """Copy to plain dicts and lists. The copy shares no part, so YAML writes it without aliases."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def read(path: Path, encoding: str | None = None, advice: str = "Save it as UTF-8.") -> Section:
    """`advice` ends the message for a file that is in another encoding."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 10} KiB, the limit for a config.")
    return parse(decode(data, path, encoding, advice), str(path))


def parse(text: str, name: str) -> Section:
    """Return the top-level mapping of `text`. Any problem raises an InputError that names its line."""
    if "\0" in text:
        raise InputError(f"{name} holds NUL bytes: it is not text, or is UTF-16 with no byte order mark. Use UTF-8.")
    try:
        anchors = _scan(text, name)
        root = yaml.compose(text, _Loader)
        if not isinstance(root, yaml.MappingNode) or not root.value:
            raise InputError(f"{name}:1: a config holds keys and values, and this file has none at its top level.")
        document = _Builder(name).build(root, 0)
    except yaml.MarkedYAMLError as error:
        raise InputError(_syntax(error, text, name)) from None
    except yaml.YAMLError as error:
        raise InputError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from None
    for key, value in root.value:
        anchored = any(key.start_mark.index <= index < value.end_mark.index for index in anchors)
        if anchored or f"${{{key.value}" in text:
            document.templates.add(key.value)
    return document


def _scan(text: str, name: str) -> list[int]:
    """Return the offsets of the anchors. This also checks the nesting, before `yaml.compose` recurses into it."""
    anchors, depth = [], 0
    events: Iterable[Any] = yaml.parse(text, _Loader)
    for event in events:
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise InputError(f"{name}:{event.start_mark.line + 1}: nested more than {MAX_DEPTH} levels deep.")
        if getattr(event, "anchor", None) and not isinstance(event, yaml.AliasEvent):
            anchors.append(event.start_mark.index)
    return anchors


def _syntax(error: yaml.MarkedYAMLError, text: str, name: str) -> str:
    line = error.problem_mark.line if error.problem_mark else 0
    content = "".join(text.splitlines()[line : line + 1]).partition("#")[0]
    if "\t" in content:
        return f"{name}:{line + 1}: this line has a tab, which YAML does not allow here. Indent with spaces."
    begun = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"{name}:{line + 1}: not valid YAML: {error.problem}{begun}."


class _Builder:
    """Turns YAML nodes into values. It expands every alias, and stops at MAX_VALUES values in total."""

    def __init__(self, name: str) -> None:
        self._name, self._left = name, MAX_VALUES
        self._scalars = yaml.constructor.SafeConstructor()
        self._top = Place(name, 1)  # the place of the top-level key that is being built

    def _place(self, node: yaml.Node) -> Place:
        return Place(self._name, node.start_mark.line + 1)

    def build(self, node: yaml.Node, depth: int) -> Any:
        self._left -= 1
        if self._left < 0:
            raise InputError(f"{self._top}: with its aliases written out, this file has over {MAX_VALUES:,} values.")
        if depth > MAX_DEPTH:
            raise InputError(f"{self._top}: an alias here holds itself, or nests more than {MAX_DEPTH} levels deep.")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, depth + 1) for item in node.value]
        return self._scalar(node)

    def _scalar(self, node: Any) -> Any:
        if not node.style and _EXPONENT.fullmatch(node.value):
            return float(node.value)
        if node.tag.endswith(":timestamp"):
            return node.value
        try:
            return self._scalars.construct_object(node)
        except (ValueError, KeyError, IndexError):
            raise InputError(f"{self._place(node)}: this value cannot be read as {node.tag}.") from None

    def _mapping(self, node: yaml.MappingNode, depth: int) -> Section:
        inherited, own = Section(self._place(node)), Section(self._place(node))
        for key_node, value_node in node.value:
            place = self._place(key_node)
            self._top = self._top if depth else place
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"{place}: a key must be a plain name.")
            value = self.build(value_node, depth + 1)
            if key_node.tag == _MERGE:
                for source in reversed(value if isinstance(value, list) else [value]):
                    if not isinstance(source, Section):
                        raise InputError(f"{place}: << needs a mapping, or a list of them.")
                    inherited = inherited.under(source)
                continue
            key = self._scalar(key_node)
            if key in own:
                raise InputError(f"{place}: duplicate key {key}, first set on line {own.at(key).line}. Keep one.")
            own.put(key, value, place)
        return inherited.under(own)
