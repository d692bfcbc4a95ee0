"""Reads the few arguments of `vllm serve` that the supervisor needs. The others are passed on unchanged."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from npu_tts.config import document
from npu_tts.config.document import Section
from npu_tts.config.omni.flags import COMMAND_LINE, DRAIN_SECONDS
from npu_tts.config.omni.options import LORA
from npu_tts.errors import InputError
from npu_tts.options import OPTIONS, Options

LOOPBACK = "127.0.0.1"
_EVERYWHERE = {"0.0.0.0": LOOPBACK, "::": "::1"}
_SIZES = "max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes"


@dataclass(frozen=True)
class Endpoint:
    """Where the server will listen."""

    host: str
    port: int
    socket_path: str | None
    secure: bool
    api_key: str | None

    @property
    def local_host(self) -> str:
        """The address that a client on this host connects to."""
        return _EVERYWHERE.get(self.host, self.host)

    @property
    def url(self) -> str:
        return str(replace(self, host=self.local_host, socket_path=None))

    def __str__(self) -> str:
        if self.socket_path:
            return f"unix:{self.socket_path}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.secure else 'http'}://{host}:{self.port}"


def _options(args: Sequence[str]) -> Iterator[tuple[str, Any, slice]]:
    """Each option's name, its first value or True, and its place in `args`."""
    for index, arg in enumerate(args):
        if arg.startswith("--"):
            name, equals, value = arg[2:].partition("=")
            follows = not equals and index + 1 < len(args) and not args[index + 1].startswith("--")
            given = value if equals else args[index + 1] if follows else True
            name, dot, inner = name.partition(".")
            yield name.replace("-", "_") + dot + inner, given, slice(index, index + 1 + follows)


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def settings_of(args: Sequence[str]) -> dict[str, Any]:
    """Follows vLLM: the command line overrides the --config file, and `--a.b c` overrides `--a JSON`."""
    settings: dict[str, Any] = {}
    dotted = Section(COMMAND_LINE)
    for name, value, _ in _options(args):
        if "." in name:
            value = _parsed(value)
            for key in reversed(name.split(".")):
                value = {key: value}
            dotted = dotted.under(Section.of(value, COMMAND_LINE), deep=True)
        elif value is True and name.startswith("no_"):
            settings[name.removeprefix("no_")] = False
        else:
            settings[name] = value
    if isinstance(settings.get("config"), str):
        saved = document.plain(document.read(Path(settings["config"])))
        settings = {str(name).replace("-", "_"): value for name, value in saved.items()} | settings
    return settings | document.plain(dotted)


def typed(settings: dict[str, Any]) -> dict[str, Any]:
    """Parses numbers and JSON. A size such as `8k` or `auto` is left out, because only vLLM can read it."""
    sizes = (name for name, value in settings.items() if name in _SIZES and isinstance(_parsed(value), str))
    return {name: _parsed(settings[name]) for name in settings.keys() - set(sizes)}


def without(args: Sequence[str], *names: str) -> list[str]:
    kept = list(args)
    for name, _, place in reversed(list(_options(args))):
        if name.partition(".")[0] in names:
            del kept[place]
    return kept


def completed(args: Sequence[str], options: Mapping[str, Any]) -> list[str]:
    """Adds --host, because vLLM's default is every interface, and turns our start-up options into vLLM's."""
    # vLLM reads its file only if the name is a word of its own, and silently ignores `--config=FILE`.
    args = [word for arg in args for word in (arg.split("=", 1) if arg.startswith("--config=") else [arg])]
    settings = settings_of(args)
    if not settings.get("host") and not settings.get("uds"):
        args = [*without(args, "host"), "--host", LOOPBACK]
    Options(**options)  # it checks the values
    ours = {name: value for name, value in options.items() if not OPTIONS[name].server_key}
    for name in options.keys() - ours.keys():
        key = OPTIONS[name].server_key
        if key in settings:
            raise InputError(f"{name} and vLLM's {key} are the same setting. Give only one of them.")
        args += [f"--{key.replace('_', '-')}", str(options[name])]
    if LORA in ours:
        ours[LORA] = str(Path(ours[LORA]).absolute())
        if not Path(ours[LORA]).exists():
            raise InputError(f"The adapter {options[LORA]} does not exist.")
    if ours:
        given = _parsed(settings.get("hf_overrides") or {})
        if not isinstance(given, dict) or given.keys() & ours.keys():
            raise InputError(f"--hf-overrides must be a JSON object without {', '.join(ours)}, which a flag sets.")
        args = [*without(args, "hf_overrides"), "--hf-overrides", json.dumps(given | ours)]
    return args


def drain_seconds(settings: dict[str, Any]) -> int:
    seconds = str(settings.get("shutdown_timeout", DRAIN_SECONDS))
    if not re.fullmatch(r"[0-9]{1,9}", seconds):
        raise InputError(f"--shutdown-timeout takes a whole number of seconds, not {seconds}.")
    return int(seconds)


def endpoint_of(settings: dict[str, Any]) -> Endpoint:
    if settings.get("headless"):
        raise InputError("A --headless stage has no API to send a test request to. Start it with `vllm serve`.")
    port, host = str(settings.get("port", 8000)), str(settings.get("host") or LOOPBACK)
    if not port.isdecimal() or not 0 < int(port) < 65536:
        raise InputError(f"--port takes a number from 1 to 65535, not {port}.")
    key = settings.get("api_key") or os.environ.get("VLLM_API_KEY")
    key = key[0] if isinstance(key, list) else key
    secure = bool(settings.get("ssl_certfile"))
    return Endpoint(host, int(port), settings.get("uds"), secure, key and str(key))
