"""Reads the values of a HyperPyYAML file. Its tags name Python code, which is never imported or run."""

import math
import re
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from npu_tts.errors import InputError
from npu_tts.platform.model_files import require
from npu_tts.platform.text import decode

CLASS = "class"  # in the mapping of a tagged value: the last part of the name that its tag gives
_MAX_BYTES, _MAX_DEPTH, _MAX_VALUES = 256 << 10, 32, 10_000
_REFERENCE = re.compile(r"<([^<>]+)>")


class _Reference(NamedTuple):
    text: str


class _Loader(yaml.SafeLoader):
    def fetch_flow_collection_start(self, kind: Any) -> None:
        if self.flow_level >= _MAX_DEPTH:  # the scanner takes seconds for thousands of brackets
            raise RecursionError
        super().fetch_flow_collection_start(kind)

    def named(self, name: str, node: yaml.Node) -> dict[Any, Any]:
        """Only keyword arguments are kept."""
        given = self.construct_mapping(node, deep=True) if isinstance(node, yaml.MappingNode) else {}
        return {**given, CLASS: name.rpartition(".")[2]}

    def reference(self, node: Any) -> _Reference:
        return _Reference(str(self.construct_scalar(node)))

    def unknown(self, node: yaml.Node) -> None:
        raise yaml.constructor.ConstructorError(
            None, None, f"npu-tts does not know the tag {node.tag}", node.start_mark
        )


for _tag in ("!new:", "!name:", "!apply:", "!module:"):
    _Loader.add_multi_constructor(_tag, _Loader.named)
for _tag in ("!ref", "!copy"):
    _Loader.add_constructor(_tag, _Loader.reference)
_Loader.add_constructor(None, _Loader.unknown)


def read(path: Path, keys: tuple[str, ...]) -> dict[str, Any]:
    """The values of these top-level keys, with their references filled in."""
    if require(path).stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is larger than {_MAX_BYTES >> 10} KiB, the limit for a model's YAML file.")
    text, visits = decode(path.read_bytes(), path), count()

    def resolved(value: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH or next(visits) > _MAX_VALUES:
            raise RecursionError
        if isinstance(value, _Reference):
            factors = [resolved(factor(part.strip()), depth + 1) for part in value.text.split("*")]
            if len(factors) > 1 and not all(isinstance(each, int | float) for each in factors):
                raise ValueError(f"!ref {value.text} multiplies something that is no number")
            return factors[0] if len(factors) == 1 else math.prod(factors)
        if isinstance(value, dict):
            return {key: resolved(each, depth + 1) for key, each in value.items()}
        return [resolved(each, depth + 1) for each in value] if isinstance(value, list) else value

    def factor(part: str) -> Any:
        if not (part.isdecimal() or (match := _REFERENCE.fullmatch(part))):
            raise ValueError(f"npu-tts reads a !ref to a key, or a product of those, and not {part!r}")
        return int(part) if part.isdecimal() else top[match[1]]  # type: ignore[index]

    try:
        if not isinstance(top := yaml.load(text, _Loader), dict):
            raise ValueError("it holds no keys")
        return {key: resolved(top[key], 0) for key in keys}
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: {error.problem}.") from None
    except KeyError as error:
        raise InputError(f"{path} lacks the key {error}.") from None
    except RecursionError:
        limits = f"{_MAX_DEPTH} levels and {_MAX_VALUES:,} values"
        raise InputError(f"{path} refers to itself, or is past the limits of {limits}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None
