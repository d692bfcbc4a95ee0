"""What one line of `--input-file` asks for. It is a text, or in JSON Lines an object with a text and its settings."""

import json
import os
import re
from pathlib import Path
from typing import Any

from npu_tts.errors import InputError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_JSON_START = re.compile(r'\[?\s{0,9}\{\s{0,9}"')
_NOT_IN_A_NAME = re.compile(r'[\x00-\x1f\x7f\ud800-\udfff/\\:*?"<>|]|\A[.\s]|[.\s]\Z')
_LONGEST_ID = 200  # bytes
_SERVER_NAMES = {"input": "text", "instructions": "instruct", "response_format": "format", "extra_params": "options"}
_SHAPE = 'Each line is one object, as in {"id": "a", "text": "Hello."}.'


def is_json_lines(path: Path, first_line: str) -> bool:
    return path.suffix.lower() in _JSON_SUFFIXES or bool(_JSON_START.match(first_line))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise InputError(f"It has the key {name!r:.100} twice.")
        found[name] = value
    return found


def _object(line: str) -> dict[str, Any]:
    try:
        found = json.loads(line, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise InputError(f"It is not valid JSON at column {error.colno}: {error.msg}. {_SHAPE}") from None
    except RecursionError:
        raise InputError(f"It is nested too deeply. {_SHAPE}") from None
    except ValueError as error:
        raise InputError(str(error)) from None
    if not isinstance(found, dict):
        raise InputError(f"It is not a JSON object. {_SHAPE}")
    given = ((str(key), value) for key, value in found.items() if value is not None)
    return _without_repeats([(_SERVER_NAMES.get(key, key), value) for key, value in given])


def _file_name(identifier: Any) -> str:
    name = str(identifier)
    if (
        type(identifier) not in (str, int)
        or not name
        or _NOT_IN_A_NAME.search(name)
        or len(name.encode()) > _LONGEST_ID
    ):
        raise InputError(
            f"The id {identifier!r:.100} cannot name a file. Give a text or a whole number of at most {_LONGEST_ID} "
            'bytes, with none of / \\ : * ? " < > |, and no dot or space at either end.'
        )
    return name


def parse(line: str, folder: Path, defaults: dict[str, Any]) -> tuple[str | None, str, dict[str, Any]]:
    """A JSON line's id, its text, and its settings over the `defaults`. Its paths count from the file's `folder`."""
    own = _object(line)
    name = _file_name(own.pop("id")) if "id" in own else None
    if "text" not in own:
        raise InputError(f'It has no "text". {_SHAPE}')
    if not isinstance(options := own.pop("options", {}), dict):
        raise InputError(f'"options" must be an object, not {options!r:.100}.')
    text, own = own.pop("text"), _without_repeats([*own.items(), *options.items()])
    if misplaced := own.keys() & {"id", "text", "options"}:
        raise InputError(f'"{min(misplaced)}" cannot stand inside "options".')
    if "ref_audio" in own:
        if not isinstance(clip := own["ref_audio"], str) or not os.path.isfile(folder / clip):  # noqa: PTH113
            raise InputError(f"The reference audio {clip!r:.200} is not a file. Its path counts from {folder}.")
        own["ref_audio"] = folder / clip
    if isinstance(own.get("dictionary"), str):
        own["dictionary"] = folder / own["dictionary"]
    if options := {key: value for key, value in defaults.get("options", {}).items() if key not in own}:
        own["options"] = options
    return name, text, {key: value for key, value in defaults.items() if key != "options"} | own
