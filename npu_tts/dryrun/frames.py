"""Finds the line of the user's code that is running, and the line of a library that it called."""

import enum
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple, cast


class Owner(enum.Enum):
    HIDDEN = enum.auto()  # the standard library, torch, torch-npu and the dry run
    LIBRARY = enum.auto()
    USER = enum.auto()  # all other code. That includes a model's own package, wherever it is installed


_HIDDEN_PACKAGES = {"torch", "torch_npu", "torchair"}
_LIBRARIES = {
    *("transformers", "diffusers", "accelerate", "peft", "safetensors", "huggingface_hub", "modelscope"),
    *("torchaudio", "torchvision", "torchmetrics", "einops", "numpy", "lightning", "pytorch_lightning"),
    *("npu_tts", "vllm", "vllm_ascend", "vllm_omni", "click", "tqdm", "pytest", "_pytest", "pluggy"),
}
_STANDARD = f"{Path(os.__file__).parent}{os.sep}"
_HIDDEN_FILES = (
    "<frozen ",
    "<eval_with_key>",
    f"{Path(__file__).parent}{os.sep}",
    sysconfig.get_path("scripts") + os.sep,
)
_PROCESS_START = f"{_STANDARD}multiprocessing{os.sep}process.py"  # the frames beyond it are the parent's
# A library runs these once for each weight. That is not a loop of the model.
_SETTING_UP = re.compile(r"(^|_)(load|save)(_|$)|^(_apply|from_pretrained)$")

_owners: dict[str, Owner] = {}


class Location(NamedTuple):
    file: str
    line: int
    via_file: str | None = None  # the innermost line of a library that the user's line called
    via_line: int | None = None


def is_installed(file: str) -> bool:
    return "-packages/" in file


def owner_of_file(file: str, module: str) -> Owner:
    package = re.split(r"[./]", file.rpartition("-packages/")[2] if is_installed(file) else module)[0]
    if package in _HIDDEN_PACKAGES or file.startswith(_HIDDEN_FILES):
        return Owner.HIDDEN
    if file.startswith(_STANDARD) and not is_installed(file):
        return Owner.HIDDEN
    return Owner.LIBRARY if package in _LIBRARIES else Owner.USER


def owner(frame: FrameType) -> Owner:
    file = frame.f_code.co_filename
    if file in _owners:
        return _owners[file]
    name = getattr(frame.f_globals.get("__spec__"), "name", None) or frame.f_globals.get("__name__")
    found = owner_of_file(file, str(name))
    if not file.startswith("<string"):  # `python -c`, but also what any library compiles for itself
        _owners[file] = found
    return found


def stack() -> Iterator[FrameType]:
    """This thread's frames, from the innermost."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename != _PROCESS_START:
        yield frame
        frame = frame.f_back


def location_of(lines: Iterable[tuple[FrameType, int]]) -> Location:
    """The user's innermost line. If all the frames are in libraries, it is their innermost line."""
    via = None
    for frame, line in lines:
        here = frame.f_code.co_filename, line
        if (whose := owner(frame)) is Owner.USER:
            return Location(*here, *via or ())
        if whose is Owner.LIBRARY:
            via = via or here
    return Location(*via or here)


def here() -> Location:
    """The same for this thread. It runs for each operator, so it reads the line of only the frames that it names."""
    library, frame = None, cast("FrameType | None", sys._getframe(1))
    while frame and (file := frame.f_code.co_filename) != _PROCESS_START:
        whose = _owners.get(file) or owner(frame)
        if whose is Owner.USER:
            return location_of((each, each.f_lineno) for each in (library, frame) if each)
        if library is None and whose is Owner.LIBRARY:
            library = frame
        frame = frame.f_back
    return location_of((each, each.f_lineno) for each in ([library] if library else stack()))


def _sets_up(frame: FrameType) -> bool:
    name = frame.f_code.co_name
    if name == "__enter__":  # each capture begins with a wait
        return frame.f_globals.get("__name__") == "torch_npu.npu.graphs"
    return bool(_SETTING_UP.search(name)) and owner(frame) is not Owner.USER


def sets_up(frames: Iterable[FrameType]) -> bool:
    return any(map(_sets_up, frames))
