"""Which families there are, and which one a checkpoint or a release's name belongs to."""

import inspect
import pkgutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from npu_tts.config import models, ports
from npu_tts.errors import InputError
from npu_tts.models.checkpoint import read_json
from npu_tts.models.interface import Family, Frontend
from npu_tts.platform.outputs import require_empty


def family_in(port: ports.Port) -> Family:
    try:
        return pkgutil.resolve_name(port.family)
    except (AttributeError, ImportError, ValueError) as error:
        raise InputError(f"{port.title} is registered, and its {port.family} cannot be imported: {error}") from error


def family_of(checkpoint: Path) -> Family:
    return family_in(port_of(checkpoint))


def port_of(checkpoint: Path) -> ports.Port:
    """Only the config files of the model's folder or file are read."""
    if model := models.at(checkpoint):
        return model.port
    config = read_json(checkpoint / "config.json")
    found = {key: config[key] for key in ("model_type", "tokenizer_type", "architecture") if key in config}
    known = ", ".join(port.title for port in ports.registered())
    raise InputError(f"{checkpoint / 'config.json'} describes a model that npu-tts lacks: {found}. It has: {known}.")


def frontend_of(checkpoint: Path, options: Mapping[str, Any]) -> Frontend:
    """A frontend gets those start-up options that it names as parameters. An adapter may call for another prompt."""
    build: Any = family_of(checkpoint).frontend
    named = inspect.signature(build).parameters
    return build(checkpoint, **{name: value for name, value in options.items() if name in named})


def _releases() -> Iterator[tuple[Family, str, str]]:
    for family in map(family_in, ports.registered()):
        yield from ((family, release, alias) for release, alias in family.releases.items())


def make_checkpoint(name: str, folder: Path, size: str = "tiny", seed: int = 0, frames: int | None = None) -> None:
    """Write seeded random weights in the layout of the release `name`. They make noise, not speech.

    The noise ends after about `frames` frames, or never if that is 0. Each family has its own default.
    """
    if size not in ("tiny", "deep", "real"):
        raise InputError(f"Unknown size {size!r}. Use tiny, deep or real.")
    require_empty(folder)
    wanted = name.rpartition("/")[2].lower()
    for family, release, alias in _releases():
        if wanted in (release.lower(), alias) and family.synthesise_checkpoint:
            family.synthesise_checkpoint(release, folder, size, seed, frames)
            return
    known = ", ".join(f"{release} ({alias})" for _, release, alias in _releases())
    raise InputError(f"Unknown release {name!r}. Use one of: {known}.")
