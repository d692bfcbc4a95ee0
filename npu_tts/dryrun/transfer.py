"""Switches on torch-npu's `transfer_to_npu` for a program that asks for CUDA, and for no other program.

The transfer changes much, such as `is_cuda` and `torch.jit.script`. So a program that is written for the NPU must run
without it, as it will on a card. To tell the two apart, we read the program's files and arguments before they run, and
we watch what it asks of `torch.cuda` while it runs.
"""

import builtins
import functools
import importlib
import importlib.machinery
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from npu_tts.dryrun import findings, frames, keyed_counts, source_scan
from npu_tts.dryrun.frames import Owner
from npu_tts.dryrun.hooks import after_call

VARIABLE = "NPU_TTS_DRY_RUN_CUDA"  # 1 or 0 decides it for every process
_INHERITED = "NPU_TTS_DRY_RUN_TRANSFERRED"  # multiprocessing runs the script again, and we cannot read it there
_TRANSFER = "torch_npu.contrib.transfer_to_npu"
# Where there is no CUDA these fail. The rest of torch.cuda is harmless there, so a program may only be checking.
_NEEDS_CUDA = {"synchronize", "Stream", "Event", "CUDAGraph", "graph", "current_stream", "current_device", "set_device"}
_TOO_LATE = (
    'dry run: this call asks for "cuda", and nothing before it did. Run again with `npu-tts dry-run --cuda`, and on a '
    "card put `from torch_npu.contrib import transfer_to_npu` after `import torch`."
)

_real_import = builtins.__import__
_forced = os.environ.get(VARIABLE) == "1"


class _Program:
    settled = os.environ.get(VARIABLE) == "0"
    has_torch_npu = False
    knows_npu = False
    told_npu = False  # by an argument, which overrides any default in its files
    pending = False
    unused = False  # the transfer is on, and has had nothing to do yet


def _may_switch() -> bool:
    if _Program.settled or _TRANSFER in sys.modules:
        return False
    return _forced or not ("vllm" in sys.modules or "npu_tts.cli" in sys.modules)


def _is_cuda(device: object) -> bool:
    return isinstance(device, str | sys.modules["torch"].device) and source_scan.device_in(str(device)) == "cuda"


def _used(*_: Any) -> None:
    """Records the first use. Code that names CUDA but never runs needs no transfer on a card."""
    if _Program.unused:
        _Program.unused = False
        findings.note("needs_transfer", 'the program says "cuda"')


def _recording_use(replace: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps one of the transfer's two functions, which are given a call's arguments in a list or a dictionary."""

    def wrapper(arguments: Any, *more: Any) -> Any:
        if _Program.unused and any(map(_is_cuda, arguments.values() if isinstance(arguments, dict) else arguments)):
            _used()
        return replace(arguments, *more)

    return sys.modules["torch"]._dynamo.disable(wrapper)


def _switch_on() -> None:
    if not _may_switch():
        return
    _Program.settled, os.environ[_INHERITED] = True, "1"
    with warnings.catch_warnings(record=True):  # its banner, and the filter that it sets for everyone
        transfer = importlib.import_module(_TRANSFER)
    for name in ("_replace_cuda_to_npu_in_list", "_replace_cuda_to_npu_in_kwargs"):
        setattr(transfer, name, _recording_use(getattr(transfer, name)))
    for owner in (transfer.torch.Tensor, transfer.torch.nn.Module):
        after_call(owner, "cuda", _used)
    _Program.unused = True


def _is_the_users(frame: FrameType) -> bool:
    """Whether this is the user's code, outside any library's import. The transfer itself imports libraries."""
    return frames.owner(frame) is Owner.USER and not any(
        each.f_code.co_name == "<module>"
        and each.f_globals.get("__name__") not in ("__main__", "__mp_main__")
        and frames.owner(each) is not Owner.USER
        for each in frames.stack()
    )


def _import(*args: Any, **kwargs: Any) -> ModuleType:
    """Switches on after the statement that imports torch, so that the variables set before it still count."""
    module = _real_import(*args, **kwargs)
    if _Program.pending and _Program.has_torch_npu and _is_the_users(sys._getframe(1)):
        _Program.pending = False
        if builtins.__import__ is _import:
            builtins.__import__ = _real_import
        _switch_on()
    return module


def _switch_on_when_possible() -> None:
    if _Program.has_torch_npu:
        _switch_on()
    elif not _Program.pending and _may_switch():
        _Program.pending, builtins.__import__ = True, _import


def _read(source: bytes) -> None:
    found = source_scan.read(source)
    _Program.knows_npu |= found.npu
    if "transfer_to_npu" in found.modules:
        keyed_counts.row(keyed_counts.OWN_TRANSFER)[0] += 1
    elif found.modules & {"vllm", "vllm_omni"} or found.modules >= {"npu_tts", "engine"}:
        _Program.knows_npu = True
    elif found.cuda and not _Program.told_npu:
        _switch_on_when_possible()


def _read_the_command() -> None:
    told = {source_scan.device_in(argument.rpartition("=")[2]) for argument in sys.argv[1:]}
    _Program.knows_npu = _Program.told_npu = "npu" in told
    script = Path(sys.argv[0]).absolute()
    if sys.argv[0] == "-c":
        source = sys.orig_argv[-len(sys.argv)]
        if source.startswith("from multiprocessing") and _INHERITED in os.environ:
            _switch_on_when_possible()
        _read(os.fsencode(source))
    elif script.is_file() and frames.owner_of_file(str(script), "__main__") is Owner.USER:
        _read(script.read_bytes())
    if _forced or "cuda" in told:
        _switch_on_when_possible()


def watch() -> None:
    """Call at start-up."""
    if _Program.settled:
        return
    loader: Any = importlib.machinery.SourceFileLoader
    real = loader.get_code

    def get_code(self: Any, fullname: str) -> Any:
        if not frames.is_installed(self.path) and frames.owner_of_file(self.path, self.name) is Owner.USER:
            _read(self.get_data(self.path))
        return real(self, fullname)

    loader.get_code = get_code
    _read_the_command()


def _asked_of_cuda(name: str, caller: FrameType) -> None:
    on_npu = _Program.knows_npu or "npu_tts.engine" in sys.modules or sys.modules["torch"].npu.is_initialized()
    if (name in _NEEDS_CUDA or not on_npu) and _is_the_users(caller):
        _switch_on()
        _used()


class _WatchedCuda(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        listening = not name.startswith("_") and (_Program.unused or _may_switch())
        if listening and frames.owner(caller := sys._getframe(1)) is Owner.USER:
            _asked_of_cuda(name, caller)
        return super().__getattribute__(name)


def _switching_first(owner: type, name: str, always: bool) -> None:
    """Wraps a method that may be the first to get a CUDA device, such as one from a config file."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _may_switch() and (always or any(map(_is_cuda, (*args, *kwargs.values())))):
            _switch_on()
            return getattr(owner, name)(self, *args, **kwargs)
        return real(self, *args, **kwargs)

    setattr(owner, name, method)


def attach(torch: Any) -> None:
    """Call once torch-npu has been imported."""
    _Program.has_torch_npu = True
    if not _may_switch():
        return
    real = torch.cuda._lazy_init

    def lazy_init() -> None:
        if _may_switch():
            raise AssertionError(_TOO_LATE)  # the type that torch raises here
        real()

    torch.cuda._lazy_init, torch.cuda.__class__ = lazy_init, _WatchedCuda
    _switching_first(torch.Tensor, "cuda", always=True)
    _switching_first(torch.nn.Module, "to", always=False)
