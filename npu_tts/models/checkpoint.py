"""Finding a checkpoint and reading its files, with every tensor accounted for."""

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
from pathlib import Path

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

__all__ = ["Weights", "locate", "parsing", "read_json", "require"]

logger = logging.getLogger(__name__)

PICKLES_ARE_SAFE = unpickles_safely(str(torch.__version__))
_MAPPED_BYTES = 32 << 20
# Parts of an adapter or of quantised weights. A layer that is read without them computes something else.
_CHANGES_A_LAYER = re.compile(r"\.(lora_|weight_scale|weight_zero|weight_offset|scales$|SCB$)")


def locate(model: str | os.PathLike[str], revision: str | None = None, only: list[str] | None = None) -> Path:
    """The folder or file of `model`, which is one of those or a hub id. As in vLLM, VLLM_USE_MODELSCOPE picks the hub.

    `only` holds patterns of the files to download. "owner/repository:name" downloads the files of that name alone.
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
    except Exception as error:  # each hub and each HTTP client has its own family of errors
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} is not a folder, and {source} did not give it: {cause}") from error
    if (path := member_in(folder, member) if member else folder) is None:
        raise InputError(f"{source} gave no model called {member} from {repository}. Check the name.")
    return path


@contextmanager
def parsing(folder: Path) -> Iterator[None]:
    """Turns what goes wrong while a config's values are read into an error for the user."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"The config files in {folder} lack the key {error}.") from None
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"The config files in {folder} hold a value that cannot be used: {error}") from None


def some(names: Iterable[str]) -> str:
    names = sorted(names)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def refuse_pickled(folder: Path) -> None:
    """Before transformers opens a folder. Its own check passes any torch from 2.6 on."""
    for path in shards_of(first_of(folder, WEIGHT_FILES)):
        if path.suffix != ".safetensors":
            refuse_unsafe_pickle(path, str(torch.__version__))


def _unpickle(path: Path) -> dict[str, Tensor]:
    """`weights_only`, so that a file cannot run code."""
    refuse_unsafe_pickle(path, str(torch.__version__))
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(f"{path} holds more than tensors, so it is not safe to load. Convert it.") from None
    except Exception as error:  # torch raises whatever the damage leads it to
        raise InputError(f"{path} is cut short or damaged ({error}). Download it again.") from None
    tensors = content.get("state_dict", content) if isinstance(content, dict) else None
    if not isinstance(tensors, dict):
        raise InputError(f"{path} does not hold named tensors.")
    return {name: tensor.detach() for name, tensor in tensors.items() if isinstance(tensor, Tensor)}


def _trim_heap() -> None:
    """glibc keeps what temporaries leave free between the weights, a tenth of their size, until it is told not to."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class TensorFile:
    """A safetensors file or a pickle. Call it with a name to read that tensor.

    What has been read of a mapped file stays in the process's memory, as a second copy of the weights, so the file is
    mapped anew every so often.
    """

    def __init__(self, path: Path) -> None:
        self._path = require(path)
        self.shapes = self._open()

    def _open(self) -> Shapes:
        self._read: Callable[[str], Tensor]
        self._allowance: float = _MAPPED_BYTES
        if self._path.suffix != ".safetensors":
            tensors = _unpickle(self._path)
            self._read = tensors.__getitem__
            if not zipfile.is_zipfile(self._path):  # torch's older format cannot be mapped
                self._allowance = math.inf
            return {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        try:
            file = safe_open(self._path, "pt")
        except SafetensorError as error:
            raise InputError(f"{self._path} is cut short or damaged ({error}). Download it again.") from None
        self._read = file.get_tensor
        return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118

    def __call__(self, name: str) -> Tensor:
        tensor = self._read(name)
        if tensor.nbytes > self._allowance:  # so a large tensor shares its mapping with none that might outlive it
            self._open()
            _trim_heap()
            tensor = self._read(name)
        self._allowance -= tensor.nbytes
        return tensor


class Weights:
    """The tensors of `expected`, from a file or from the shards of an index. Call it with a name to read one.

    Those that match the pattern `unused` may be missing, since inference does not read them. Any other tensor in the
    files gets a warning, as in transformers. `ties` gives a second name to a tensor, which may be stored under either.
    """

    def __init__(
        self, path: Path, expected: Shapes, unused: str | None = None, ties: Mapping[str, str] | None = None
    ) -> None:
        def needed(name: str) -> bool:
            return not (unused and re.match(unused, name))

        self._homes = {name: (file, name) for file in map(TensorFile, shards_of(path)) for name in file.shapes}
        for second, first in (ties or {}).items():
            if home := self._homes.get(first) or self._homes.get(second):
                self._homes[first] = self._homes[second] = home
            expected = expected | {second: expected[first]}
        self.shapes = {name: shape for name, shape in expected.items() if needed(name)}
        self.changes: dict[str, Callable[[Tensor], Tensor]] = {}  # what an adapter does to a tensor as it is read

        found = {name: file.shapes[stored] for name, (file, stored) in self._homes.items()}
        unknown = [*filter(needed, found.keys() - expected.keys())]
        if parts := [*filter(_CHANGES_A_LAYER.search, unknown)]:
            raise InputError(
                f"{path} is quantised, or holds an adapter that was not merged: it has {some(parts)}. Give the plain "
                "weights, and any adapter as --lora."
            )
        faults = {
            "lacks": self.shapes.keys() - found.keys(),
            "has the misshapen": [f"{n} {found[n]} for {s}" for n, s in self.shapes.items() if found.get(n, s) != s],
        }
        if told := "; ".join(f"it {fault} {some(names)}" for fault, names in faults.items() if names):
            raise InputError(f"{path} does not match its config.json: {told}.")
        if unknown:
            logger.warning("%s has tensors that are not used: %s.", path, some(unknown))

    def __call__(self, name: str) -> Tensor:
        file, stored = self._homes[name]
        return self.changes[name](file(stored)) if name in self.changes else file(stored)

    def pair(self, name: str) -> list[Tensor]:
        """The weight and bias of the layer `name`."""
        return [self(f"{name}.weight"), self(f"{name}.bias")]
