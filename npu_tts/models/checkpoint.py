"""Finds a checkpoint, reads its files, and checks that it has the tensors that its config describes."""

import ctypes
import logging
import math
import os
import pickle
import re
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from npu_tts.config.models import local_path
from npu_tts.errors import InputError
from npu_tts.layers.transformer import Shapes
from npu_tts.platform.model_files import (
    WEIGHT_FILES,
    first_of,
    member_in,
    member_patterns,
    read_json,
    refuse_unsafe_pickle,
    require,
    shards_of,
    unpickles_safely,
    uses_modelscope,
)

__all__ = ["Weights", "locate", "parsing", "read_json"]

Read = Callable[[str], Tensor]  # reads a tensor by its name
Pair = tuple[Tensor, Tensor]  # usually a weight and its bias

logger = logging.getLogger(__name__)

PICKLES_ARE_SAFE = unpickles_safely(str(torch.__version__))
# `npu-tts estimate` sets this. Then `Weights` opens no file, and every tensor is zeros.
WITHOUT_WEIGHTS: ContextVar[bool] = ContextVar("without_weights", default=False)
_MAPPED_BYTES = 32 << 20
# These names belong to an adapter or to quantised weights. A layer would be wrong if they were ignored.
_CHANGES_A_LAYER = re.compile(r"\.(lora_|weight_scale|weight_zero|weight_offset|scales$|SCB$)")


def locate(model: str | os.PathLike[str], revision: str | None = None, only: list[str] | None = None) -> Path:
    """Return the folder or file of `model`, which is a path or a hub id. VLLM_USE_MODELSCOPE picks the hub.

    `only` holds patterns of the files to download. "owner/repository:name" downloads only the files of that name.
    """
    name = os.fspath(model)
    if path := local_path(name):
        return path
    repository, _, member = name.partition(":")
    only = member_patterns(member) if member else only
    source = "ModelScope" if uses_modelscope() else "Hugging Face"
    try:
        if uses_modelscope():
            import modelscope as hub
        else:
            import huggingface_hub as hub
        folder = Path(hub.snapshot_download(repository, revision=revision, **{"allow_patterns": only} if only else {}))
    except Exception as error:  # each hub and each HTTP client raises its own error classes
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} is not a folder, and it could not be downloaded from {source}: {cause}") from error
    if (path := member_in(folder, member) if member else folder) is None:
        raise InputError(f"{repository} on {source} has no model called {member}. Check the name.")
    return path


@contextmanager
def parsing(folder: Path) -> Iterator[None]:
    """Turn any error from reading a config's values into an error for the user."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"The config files in {folder} lack the key {error}.") from None
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"The config files in {folder} hold a value that cannot be used: {error}") from None


def require_values(config: Mapping[str, object], supported: Mapping[str, object]) -> None:
    """Use within `parsing`. Each of these keys must be absent, or have the one value that npu-tts implements."""
    for key, value in supported.items():
        if config.get(key, value) != value:
            raise ValueError(f"{key} is {config[key]!r}, and only {value!r} is supported")


def pair(read: Read, name: str) -> Pair:
    """Return the weight and the bias of the layer `name`."""
    return read(f"{name}.weight"), read(f"{name}.bias")


def first_few(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def refuse_pickled(folder: Path) -> None:
    """Call this before transformers opens a folder. Its own check accepts torch 2.6 to 2.9, which are unsafe."""
    for path in shards_of(first_of(folder, WEIGHT_FILES)):
        if path.suffix != ".safetensors":
            refuse_unsafe_pickle(path, str(torch.__version__))


def unpickle(path: Path) -> object:
    """Load with `weights_only`, so that a file cannot run code."""
    refuse_unsafe_pickle(path, str(torch.__version__))
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(f"{path} holds more than tensors, so it is not safe to load. Convert it.") from None
    except Exception as error:  # a damaged file can make torch raise any kind of error
        raise InputError(f"{path} is cut short or damaged ({error}). Download it again.") from None


def _pickled_tensors(path: Path) -> dict[str, Tensor]:
    content = unpickle(path)
    tensors = content.get("state_dict", content) if isinstance(content, dict) else None
    if not isinstance(tensors, dict):
        raise InputError(f"{path} does not hold named tensors.")
    return {name: tensor.detach() for name, tensor in tensors.items() if isinstance(tensor, Tensor)}


def _trim_heap() -> None:
    """Return freed memory to the system. Otherwise glibc keeps about a tenth of the weights' size."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class TensorFile:
    """A safetensors file or a pickle. Call it with a name to read that tensor.

    The pages of a mapped file stay in memory once they are read, as a second copy of the weights. To release them, the
    file is mapped again after every `_MAPPED_BYTES`.
    """

    def __init__(self, path: Path) -> None:
        self._path = require(path)
        self.shapes = self._open()

    def _open(self) -> Shapes:
        self._read: Read
        self._bytes_left: float = _MAPPED_BYTES
        if self._path.suffix != ".safetensors":
            tensors = _pickled_tensors(self._path)
            self._read = tensors.__getitem__
            if not zipfile.is_zipfile(self._path):  # torch's older format cannot be mapped
                self._bytes_left = math.inf
            return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        try:
            file = safe_open(self._path, "pt")
        except SafetensorError as error:
            raise InputError(f"{self._path} is cut short or damaged ({error}). Download it again.") from None
        self._read = file.get_tensor
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118

    def __call__(self, name: str) -> Tensor:
        tensor = self._read(name)
        if tensor.nbytes > self._bytes_left:  # a large tensor gets its own mapping, which is released with it
            self._open()
            _trim_heap()
            tensor = self._read(name)
        self._bytes_left -= tensor.nbytes
        return tensor


class _Zeros:
    """Takes the place of a `TensorFile`. numpy's zeros take no memory until they are written."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes

    def __call__(self, name: str) -> Tensor:
        return torch.from_numpy(np.zeros(self.shapes[name], np.int16)).view(torch.bfloat16)


class Weights:
    """The tensors of `expected`, from a file or from the shards of an index. Call it with a name to read one.

    Tensors that match the pattern `unused` may be missing, because inference does not read them. Any other tensor in
    the files gets a warning, as in transformers. `ties` maps a second name to a tensor, which may be stored under
    either.
    """

    def __init__(
        self, path: Path, expected: Shapes, unused: str | None = None, ties: Mapping[str, str] | None = None
    ) -> None:
        def needed(name: str) -> bool:
            return not (unused and re.match(unused, name))

        files = [_Zeros(expected)] if WITHOUT_WEIGHTS.get() else map(TensorFile, shards_of(path))
        self._sources = {name: (file, name) for file in files for name in file.shapes}
        for second, first in (ties or {}).items():
            if source := self._sources.get(first) or self._sources.get(second):
                self._sources[first] = self._sources[second] = source
            expected = expected | {second: expected[first]}
        self.shapes = {name: shape for name, shape in expected.items() if needed(name)}
        self.changes: dict[str, Callable[[Tensor], Tensor]] = {}  # what an adapter does to a tensor as it is read

        found = {name: file.shapes[stored] for name, (file, stored) in self._sources.items()}
        unknown = [*filter(needed, found.keys() - expected.keys())]
        if parts := [*filter(_CHANGES_A_LAYER.search, unknown)]:
            raise InputError(
                f"{path} is quantised, or holds an adapter that was not merged: it has {first_few(parts)}. "
                "Give the plain weights, and any adapter as --lora."
            )
        faults = {
            "lacks": self.shapes.keys() - found.keys(),
            "has the misshapen": [f"{n} {found[n]} for {s}" for n, s in self.shapes.items() if found.get(n, s) != s],
        }
        if problems := "; ".join(f"it {fault} {first_few(names)}" for fault, names in faults.items() if names):
            raise InputError(f"{path} does not match its config: {problems}.")
        if unknown:
            logger.warning("%s has tensors that are not used: %s.", path, first_few(unknown))

    def __call__(self, name: str) -> Tensor:
        file, stored = self._sources[name]
        return self.changes[name](file(stored)) if name in self.changes else file(stored)
