"""Models that come by an entry point, ours or another package's. docs/porting.md shows how to write one."""

import functools
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Any

logger = logging.getLogger(__name__)

GROUP = "npu_tts.models"
_TAKEN = ("qwen3_tts", "voxcpm")

Reader = Callable[[str], Mapping[str, Any] | None]  # a checkpoint's JSON file by its relative name; None if missing


@dataclass(frozen=True)
class Release:
    """What it takes to plan a server's memory, and to tell whether a download is whole."""

    hub_id: str
    parameters: int  # without the vocoder
    vocoder_parameters: int
    kv_values: int  # per position
    frame_rate: float  # frames per second of speech
    files: tuple[tuple[str, ...], ...] = ()  # that a checkpoint needs, each with its alternatives
    clones: bool = False  # from a clip with its transcript


@dataclass(frozen=True, eq=False)
class Port:
    """The module that holds it must import no torch: `config`, `doctor` and every vLLM process read it."""

    name: str
    title: str
    family: str  # its `npu_tts.models.Family`, as "module:name"
    releases: tuple[Release, ...]
    describes: Callable[[Reader], Release | None]  # the release that a checkpoint is, or was tuned from
    architecture: str = "Qwen2ForCausalLM"  # one that vLLM knows, to get through its config checks; it is never built
    config_folder: str | None = None  # where vLLM finds a config.json, in a checkpoint with none at its top
    sampling: Mapping[str, Any] = field(default_factory=dict)  # a server's defaults, under vLLM's names


@functools.cache
def registered() -> tuple[Port, ...]:
    """A package that is broken costs its own model, with a warning, and no other."""
    ports: dict[str, Port] = {}
    for entry in sorted(entry_points(group=GROUP), key=lambda entry: entry.name):
        try:
            port = entry.load()
            if not isinstance(port, Port) or not re.fullmatch(r"\w+", port.name, re.ASCII) or not port.releases:
                raise TypeError("it must be a Port with a release, and a name of letters, digits and underscores")
            if port.name in _TAKEN or ports.setdefault(port.name, port) is not port:
                raise ValueError(f"another model is called {port.name}")
        except Exception as error:  # whatever its import raises
            logger.warning("The model that %s registers is left out: %s: %s", entry.value, type(error).__name__, error)
    return tuple(ports.values())
