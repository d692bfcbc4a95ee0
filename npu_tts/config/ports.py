"""The registry of models. Each model is a port, which any package can add by an entry point. See docs/porting.md."""

import functools
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

GROUP = "npu_tts.models"

Reader = Callable[[str], Mapping[str, Any] | None]  # a checkpoint's JSON file by its relative name; None if missing


@dataclass(frozen=True)
class Release:
    """The facts about one released checkpoint: its sizes, its files, and what its requests need."""

    hub_id: str  # "owner/repository", or "owner/repository:name" for one of the many models in a repository
    parameters: int  # without the vocoder
    vocoder_parameters: int
    kv_values: int  # the values in the KV cache for one position
    frame_rate: float  # frames per second of speech
    files: tuple[tuple[str, ...], ...] = ()  # the files that a checkpoint needs, each with its alternatives
    clones: bool = False  # whether it can clone a voice from a clip and its transcript
    needs: str | None = None  # "ref_audio" or "instruct", if it cannot speak without one
    task_type: str | None = None  # the speech API's field, if its requests have to set that
    stock_pipeline: str | None = None  # vLLM-Omni's own pipeline for it, if config/stock_pipelines.py lists one
    foreign_pipeline: str | None = None  # vLLM-Omni's own, if that file lacks it. A server that needs it is left alone
    # The values that it keeps besides the KV cache and the vocoder's state: for each slot, and for all slots together.
    slot_values: int = 0
    shared_values: int = 0

    @property
    def name(self) -> str:
        return re.split("[/:]", self.hub_id)[-1]


@dataclass(frozen=True, eq=False)
class Port:
    """Registers a model. Its module must not import torch, because `config`, `doctor` and every vLLM process load it.

    `describes` or `finds` gives the release that a checkpoint is, or was tuned from, and None for any other model.
    """

    name: str
    title: str
    family: str  # its `npu_tts.models.Family`, as "module:name"
    releases: tuple[Release, ...]
    describes: Callable[[Reader], Release | None] = lambda read: None  # for a folder with a config.json
    architecture: str = "Qwen2ForCausalLM"  # any that vLLM knows. It passes vLLM's checks, and is never built
    config_folder: str | None = None  # where vLLM finds a config.json, in a checkpoint with none at its top
    sampling: Mapping[str, Any] = field(default_factory=dict)  # a server's defaults, under vLLM's names
    finds: Callable[[Path], Release | None] = lambda path: None  # for a file, or a folder with no config.json
    found_by: tuple[
        str, ...
    ] = ()  # the small files by which `finds` knows a folder, so that a hub can be asked for them
    check: Callable[[Path], object] = lambda path: None  # raises InputError for what `Release.files` cannot show
    adapter: str = "npu_tts.serving.adapter:DefaultAdapter"  # reads the speech API's fields, as "module:name"
    more_files: Callable[[Path], Iterable[Path]] = lambda path: ()  # needed files whose place depends on the path
    # A function, as "module:name", that raises what the loader would. `doctor` calls it in a child process with torch.
    check_tensors: str | None = None
    # Its `Family.decoder_options`, for `config lint`: each with its type or its range. None leaves them to the server.
    options: Mapping[str, type | range] | None = None

    @property
    def pipeline(self) -> str:
        return pipeline_of(self.name)


def pipeline_of(port_name: str) -> str:
    return f"npu_tts_{port_name}"


@functools.cache
def registered() -> tuple[Port, ...]:
    """The built-in ports come first. A port that cannot be loaded is skipped with a warning."""
    ports: dict[str, Port] = {}
    entries = sorted(entry_points(group=GROUP), key=lambda entry: (not entry.value.startswith("npu_tts."), entry.name))
    for entry in entries:
        try:
            port = entry.load()
            if not isinstance(port, Port) or not re.fullmatch(r"\w+", port.name, re.ASCII) or not port.releases:
                raise TypeError("it must be a Port with a release, and a name of letters, digits and underscores")
            if ports.setdefault(port.name, port) is not port:
                raise ValueError(f"another model is called {port.name}")
        except Exception as error:  # whatever its import raises
            logger.warning("The model that %s registers is left out: %s: %s", entry.value, type(error).__name__, error)
    return tuple(ports.values())
