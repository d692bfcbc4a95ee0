"""The config that sglang-omni would hold after reading a file: class defaults, then `shared`, then `stages`.

sglang-omni's loader stops at the first value that it refuses. This loader records each such value, and continues.
"""

from collections import defaultdict
from typing import Any

from npu_tts.config.document import MAX_DEPTH, Place, Section, shown
from npu_tts.config.findings import Finding, did_you_mean, error
from npu_tts.config.sglang import schema
from npu_tts.config.sglang.pipelines import Pipeline
from npu_tts.config.sglang.schema import ANY, FREE, Field

REFUSED = "so sglang-omni refuses to start"
Trail = tuple[tuple[str, Place], ...]  # the keys that lead to a value, each with its line
_Writes = dict[tuple[str, ...], tuple[Trail, Any]]


class Loader:
    def __init__(self, document: Section, pipeline: Pipeline) -> None:
        self._pipeline, self._schema = pipeline, pipeline.schema
        self.refused: dict[str, list[Finding]] = defaultdict(list)  # by kind
        shared: _Writes = {}
        explicit: _Writes = {}
        self._shared(document, shared)
        rest = document.without("config_cls", "shared", *(["stages"] if document.get("stages") is None else []))
        self._mapping((), rest, self._schema, explicit)
        # The tree is built twice, because `effective` also gets the defaults.
        self.written, self.effective = (_tree(shared | explicit, document.at("config_cls")) for _ in range(2))
        stages: dict[str, Any] = {
            name: ({"engine": {}} if name == pipeline.model.engine else {}) | stage.defaults
            for name, stage in pipeline.stages.items()
        }
        _fill(self.effective, pipeline.defaults | {"stages": stages})

    def _refuse(self, kind: str, trail: Trail, message: str, fix: str) -> None:
        key, place = trail[-1]
        self.refused[kind].append(Finding("error", place, key, f"{message}, {REFUSED}.", fix))

    def _mapping(self, trail: Trail, mapping: Section, group: Any, writes: _Writes) -> None:
        for name, value in mapping.items():
            here, node = trail, group
            for key in str(name).split(".", MAX_DEPTH):  # a dotted key is a path
                here, parent = (*here, (key, mapping.at(name))), node
                node = FREE if node is FREE else None if isinstance(node, Field) else node.get(key, node.get(ANY))
                if node is None or not key:
                    self._unknown(here, parent)
                    break
            else:
                self._value(here, value, node, writes)

    def _value(self, trail: Trail, value: Any, node: Any, writes: _Writes) -> None:
        path = tuple(key for key, _ in trail)
        if isinstance(value, Section) and (node is FREE or not isinstance(node, Field)):
            return self._mapping(trail, value, node, writes)
        if path[-1] in schema.NULLABLE_GROUPS and not isinstance(node, Field):
            node = schema.NO_GROUP
        if isinstance(node, Field):
            try:
                value = node.read(value)
            except ValueError:
                return self._refuse("value", trail, f"{path[-1]} is {shown(value)}", f"Make it {node.expects}.")
        else:
            by_name = ", each stage under its name and with no dash" if path == ("stages",) else ""
            fix = f"Give it keys and values{by_name}, or remove it."
            return self._refuse("value", trail, f"{path[-1]} is {shown(value)}, not a mapping", fix)
        earlier, first = writes.setdefault(path, (trail, value))
        if first is not value and first != value:
            message = f"{path[-1]} is {shown(value)} here and {shown(first)} on line {earlier[-1][1].line}"
            self._refuse("twice", trail, f"{message}, with the same precedence", "Keep one.")
        return None

    def _unknown(self, trail: Trail, parent: Any) -> None:
        *path, key = (name for name, _ in trail)
        known = () if isinstance(parent, Field) else parent
        in_stage = len(path) == 2 and path[0] == "stages"
        if path == ["stages"]:
            message, fix = f"{self._pipeline.model.name} has no stage {key}", f"Use one of: {', '.join(known)}."
        elif key in schema.REMOVED:
            message, fix = f"{key} belongs to an earlier schema", schema.REMOVED[key]
        elif key in schema.WIRING + schema.WIRING_HOOKS:
            message, fix = f"{key} belongs to the model's class and cannot be set", "Remove it."
        elif in_stage and key == "engine":
            message, fix = f"{path[1]} runs no engine", f"Move engine to {self._pipeline.model.engine}."
        elif in_stage and key in self._pipeline.takes(path[1]):
            message, fix = f"{key} is not a key of the stage itself", "Move it under factory."
        elif in_stage and key in schema.ENGINE:
            message = f"{key} is not a key of the stage itself"
            fix = f"Move it to {self._pipeline.model.engine}.engine."
        else:
            message = f"{key} is not a key of {'.'.join(path) or 'the file'}"
            fix = did_you_mean(key, known, cutoff=0.75)
        self._refuse("key", trail, message, fix)

    def _shared(self, document: Section, writes: _Writes) -> None:
        entries = document.get("shared")
        if entries is None:
            return
        if not isinstance(entries, list):
            self._bad_selector(document, "shared", "shared is not a list", "Start each entry with `- select:`.")
            return
        for entry in entries:
            if not isinstance(entry, Section) or "select" not in entry or len(entry) < 2:
                where = entry if isinstance(entry, Section) else document
                self._bad_selector(where, "shared", "An entry of shared lacks select or settings", "Give it both.")
                continue
            for name in self._selected(entry):
                trail = (("stages", document.at("stages" if "stages" in document else "shared")), (name, entry.place))
                self._mapping(trail, entry.without("select"), self._schema["stages"][name], writes)

    def _selected(self, entry: Section) -> list[str]:
        select, names = entry["select"], list(self._pipeline.stages)
        if not isinstance(select, Section) or not select:
            return self._bad_selector(entry, "select", "select names no selector", "Give it stages, engine or exclude.")
        for key, value in select.items():
            if key not in ("stages", "engine", "exclude"):
                return self._bad_selector(select, key, f"{key} is not a selector", "Use stages, engine or exclude.")
            if key == "engine" and not isinstance(value, bool):
                return self._bad_selector(select, key, f"engine is {shown(value)}", "Make it true or false.")
            listed = (value or []) if key == "exclude" else value
            if key != "engine" and not (isinstance(listed, list) and all(name in names for name in listed)):
                message = f"{key} is {shown(value)}, not a list of {self._pipeline.model.name}'s stages"
                return self._bad_selector(select, key, message, f"List some of: {', '.join(names)}.")
        names = [name for name in names if name in select.get("stages", names)]
        names = [name for name in names if not select.get("engine") or name == self._pipeline.model.engine]
        names = [name for name in names if name not in (select.get("exclude") or [])]
        return names or self._bad_selector(entry, "select", "select matches no stage", "Widen it, or remove the entry.")

    def _bad_selector(self, section: Section, key: Any, message: str, fix: str) -> list[str]:
        self.refused["selector"].append(error(section, key, f"{message}, {REFUSED}.", fix))
        return []


def _tree(writes: _Writes, place: Place) -> Section:
    root = Section(place)
    for trail, value in sorted(writes.values(), key=lambda write: len(write[0])):
        section = root
        for key, line in trail[:-1]:
            if not isinstance(section.get(key), Section):
                section.put(key, Section(line), line)
            section = section[key]
        section.put(trail[-1][0], value, trail[-1][1])
    return root


def _fill(section: Section, defaults: dict[str, Any]) -> None:
    """A default gets the line of the nearest section that the file has."""
    for key, value in defaults.items():
        if key not in section:
            section.put(key, Section(section.place) if isinstance(value, dict) else value, section.place)
        if isinstance(value, dict) and section[key] is not None:
            _fill(section[key], value)
