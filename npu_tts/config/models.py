"""Finds the port and the release of a model from its name or its files, without torch or a network."""

import functools
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from npu_tts.config import ports, stock_pipelines
from npu_tts.config.stock_pipelines import ModelKind
from npu_tts.errors import InputError
from npu_tts.platform import child
from npu_tts.platform.model_files import MissingFile, adapter_in, member_in, member_patterns, read_json, uses_modelscope

_ASK_MODELSCOPE = """
import os, sys
_, repository, revision, *sys.path = sys.argv
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
import modelscope
print("\\nfolder:", modelscope.snapshot_download(repository, revision=revision or None, local_files_only=True))
"""


@dataclass(frozen=True, kw_only=True)
class Model(ports.Release):
    """A release, with the port that runs it."""

    port: ports.Port
    kind: ModelKind


@functools.cache
def _kind(port: ports.Port, stock_pipeline: str | None) -> ModelKind:
    return stock_pipelines.BY_NAME.get(stock_pipeline or "") or ModelKind(port.pipeline, port.name)


def _model(port: ports.Port, release: ports.Release) -> Model:
    return Model(**vars(release), port=port, kind=_kind(port, release.stock_pipeline))


def every_model() -> tuple[Model, ...]:
    return tuple(_model(port, release) for port in ports.registered() for release in port.releases)


def every_kind() -> tuple[ModelKind, ...]:
    return tuple(dict.fromkeys(model.kind for model in every_model()))


def reader(folder: Path) -> ports.Reader:
    return functools.cache(lambda name: read_json(folder / name) if (folder / name).exists() else None)


def described(read: ports.Reader) -> Model | None:
    return next((_model(port, release) for port in ports.registered() if (release := port.describes(read))), None)


def found(path: Path) -> Model | None:
    """Identify a checkpoint that has no config.json."""
    return next((_model(port, release) for port in ports.registered() if (release := port.finds(path))), None)


def at(path: Path) -> Model | None:
    """Return None for a model that no port supports. Raise InputError if `path` holds no model at all."""
    if (model := described(reader(path)) or found(path)) is None:
        if adapter_in(path) and not (path / "config.json").exists():
            fix = "Give the model that it was trained on, and give this folder as --lora."
            raise InputError(f"{path} is a LoRA adapter. {fix}")
        read_json(path / "config.json")
    return model


def local_path(name: str) -> Path | None:
    """The folder or the model file that `name` is, or None for a hub id. Raises InputError for anything else."""
    path = Path(name).expanduser()
    if path.is_dir() or (path.is_file() and found(path)):
        return path
    if name.count("/") != 1 or name.startswith((".", "/", "~")) or path.exists():
        example = next((f" such as {model.hub_id}" for model in every_model() if ":" not in model.hub_id), "")
        raise InputError(f"{name} is neither a folder nor a hub id{example}, nor a model file that exists.")
    if (collection := collection_of(name)) and not name.partition(":")[2]:
        raise InputError(f"{name} holds many models. Name one of them, as in {collection.hub_id}.")
    return None


def collection_of(name: str) -> Model | None:
    """If `name` is in a repository that holds many models, return the first release of that repository."""
    repository = name.lower().partition(":")[0]
    return next((model for model in every_model() if model.hub_id.lower().startswith(f"{repository}:")), None)


def path_of(name: str, revision: str | None = None) -> Path | None:
    """The local folder or model file. For a hub id it is in the hub's cache, and may be only partly downloaded."""
    if path := local_path(name):
        return path
    repository, _, member = name.partition(":")
    folder = _modelscope_cached(repository, revision) if uses_modelscope() else _cached(repository, member, revision)
    return member_in(folder, member) if folder and member else folder


def _cached(repository: str, member: str, revision: str | None) -> Path | None:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    nested = (f"{port.config_folder}/config.json" for port in ports.registered() if port.config_folder)
    for file in ("config.json", *nested, *(name for port in ports.registered() for name in port.found_by)):
        try:
            cached = try_to_load_from_cache(repository, file, revision=revision)
        except ValueError as error:
            raise InputError(f"{repository} is neither a folder nor a hub id: {error}") from None
        if isinstance(cached, str) and not member:
            return Path(cached).parents[file.count("/")]
    if not member:
        return None
    try:
        only = member_patterns(member)
        return Path(snapshot_download(repository, revision=revision, allow_patterns=only, local_files_only=True))
    except OSError:  # it is not in the cache
        return None


def _modelscope_cached(repository: str, revision: str | None) -> Path | None:
    """Only ModelScope's client knows every layout of its cache. It imports torch, so a child process calls it."""
    if client := sys.modules.get("modelscope"):
        try:
            return Path(client.snapshot_download(repository, revision=revision, local_files_only=True))
        except Exception:  # the model is not cached. Each release of the client raises a different exception
            return None
    command = sys.executable, "-c", _ASK_MODELSCOPE, repository, revision or "", *filter(None, sys.path)
    answer = re.search(r"^folder: (.+)$", child.run(command, 60)[1], re.MULTILINE)
    return Path(answer[1]) if answer else None


def find(name: str, revision: str | None = None) -> Model | None:
    """Identify a model by its released name or its config files. Return None if neither identifies it."""
    if not Path(name).exists():
        for model in every_model():
            if name.lower() in (model.hub_id.lower(), model.name.lower()):
                return model
    if path := path_of(name, revision):
        try:
            return at(path)
        except MissingFile:
            if local_path(name):
                raise
    return replace(collection, hub_id=name) if (collection := collection_of(name)) else None
