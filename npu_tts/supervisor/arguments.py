"""The few of `vllm serve`'s arguments that its supervisor must understand. All are passed on as they were typed."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_tts.config import document
from npu_tts.config.omni.flags import FILE_KEYS
from npu_tts.errors import InputError

_EVERYWHERE = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Endpoint:
    """Where the server will listen, as a client on this host reaches it."""

    host: str
    port: int
    socket_path: str | None
    secure: bool
    api_key: str | None

    @property
    def url(self) -> str:
        return (
            f"{'https' if self.secure else 'http'}://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"
        )

    def __str__(self) -> str:
        return f"unix:{self.socket_path}" if self.socket_path else self.url


def _options(args: Sequence[str]) -> Iterator[tuple[str, Any, slice]]:
    """Each option's name, its first value or True, and where it stands."""
    for index, arg in enumerate(args):
        if arg.startswith("--"):
            name, equals, value = arg[2:].partition("=")
            follows = not equals and index + 1 < len(args) and not args[index + 1].startswith("--")
            given = value if equals else args[index + 1] if follows else True
            yield name.replace("-", "_"), given, slice(index, index + 1 + follows)


def settings_of(args: Sequence[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value, _ in _options(args):
        if value is True and name.startswith("no_"):
            name, value = name.removeprefix("no_"), False
        settings[name] = value
    if isinstance(settings.get("config"), str):  # vLLM's own file of arguments
        saved = document.plain(document.read(Path(settings["config"])))
        settings = {str(name).replace("-", "_"): value for name, value in saved.items()} | settings
    return settings


def typed(settings: dict[str, Any]) -> dict[str, Any]:
    """With numbers and JSON parsed. A length such as `8k` is vLLM's to read, and is left out."""
    parsed = {}
    for name, value in settings.items():
        try:
            parsed[name] = json.loads(value) if isinstance(value, str) else value
        except ValueError:
            if name in ("dtype", "quantization", "kv_cache_dtype"):
                parsed[name] = value
    return parsed


def without_file(args: Sequence[str]) -> list[str]:
    kept = list(args)
    for name, _, place in reversed(list(_options(args))):
        if name in FILE_KEYS:
            del kept[place]
    return kept


def endpoint_of(settings: dict[str, Any]) -> Endpoint:
    if settings.get("headless"):
        raise InputError("A --headless stage has no API to send a canary to. Start it with `vllm serve`.")
    port, host = str(settings.get("port", 8000)), str(settings.get("host") or "")
    if not port.isdecimal() or not 0 < int(port) < 65536:
        raise InputError(f"--port takes a number from 1 to 65535, not {port}.")
    key = settings.get("api_key") or os.environ.get("VLLM_API_KEY")
    key = key[0] if isinstance(key, list) else key
    secure = bool(settings.get("ssl_certfile"))
    return Endpoint(_EVERYWHERE.get(host, host), int(port), settings.get("uds"), secure, key and str(key))
