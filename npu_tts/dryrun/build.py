"""Builds the libraries that torch-npu expects from CANN, to fit the wheel that is installed."""

import atexit
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from npu_tts.dryrun import wheels
from npu_tts.dryrun.report import TOTALS
from npu_tts.errors import NpuTtsError
from npu_tts.platform.host import cache_folder

KERNEL_LIST = "kernels.txt"  # the name of each counter after the totals
OTHER_KERNELS = ("legacy_kernel", "layout_copy", "stand_in", "triton")

_CHECKSUM = "checksum"
_RUNTIME = Path(__file__).with_name("runtime.c")
_EMPTY_LIBRARIES = (
    *("acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph", "hccl", "nnopbase", "opapi"),
    *("ascend_hal", "msprofiler"),  # for torch-npu's profiler, which then records the host's side alone
)
_HANDLES = ("Scalar", "IntArray", "FloatArray", "BoolArray", "ScalarList")
_CREATORS = (
    *(f"aclCreate{kind}" for kind in (*_HANDLES, "DataBuffer", "TensorDesc")),
    *("aclopCreateAttr", "aclprofCreateConfig"),
)
# torch-npu looks these up by name at run time, and fails or warns without them.
_LOOKED_UP = (
    *(f"aclDestroy{kind}" for kind in (*_HANDLES, "AclOpExecutor")),
    *("aclmdlRICaptureTaskGrpBegin", "aclmdlRICaptureThreadExchangeMode", "aclSetCompileopt", "HcclSetConfig"),
    *("aclrtGetLastError", "aclrtPeekAtLastError", "aclrtDestroyStreamForce", "aclrtSetDeviceSatMode"),
    *("aclrtSetStreamFailureMode", "aclrtSetStreamOverflowSwitch", "aclrtSetStreamAttribute"),
    *("aclrtSetOpWaitTimeout", "aclrtSetOpExecuteTimeOut", "aclrtSetOpExecuteTimeOutV2"),
    *("aclrtSetSysParamOpt", "aclrtCtxSetSysParamOpt"),
    *(f"aclprof{step}" for step in ("Init", "SetConfig", "Start", "Stop", "DestroyConfig", "Finalize")),
)


def stand_in(wheel: Path | None = None) -> Path:
    """The folder of the stand-in for a torch-npu's libraries. It is built on first use and kept."""
    wheel = wheel or wheels.libraries_for(sys.executable)
    stat = (wheel / wheels.MAIN_LIBRARY).stat()
    recipe = repr((str(wheel), stat.st_size, stat.st_mtime_ns, TOTALS)).encode()
    digest = hashlib.sha256(recipe + _RUNTIME.read_bytes() + Path(__file__).read_bytes()).hexdigest()
    folder = cache_folder() / f"dry-run-{digest[:16]}"
    try:
        if not _is_whole(folder):
            _build_into(wheel, folder)
    except OSError:  # a cache that cannot be written
        scratch = tempfile.mkdtemp(prefix="npu-tts-")
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        _build_into(wheel, folder := Path(scratch, folder.name))
    return folder


def _checksum(folder: Path) -> bytes:
    files = (*sorted(folder.glob("*.so")), folder / KERNEL_LIST)
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).digest()


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder)
    except OSError:
        return False


def _build_into(wheel: Path, folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        _build(wheel, built := Path(scratch, "lib"))
        (built / _CHECKSUM).write_bytes(_checksum(built))
        try:
            if folder.exists() and not _is_whole(folder):
                folder.rename(Path(scratch, "damaged"))
            built.rename(folder)
        except OSError:
            if not _is_whole(folder):  # otherwise another first run won the race
                raise


def _tool(*command: str | Path) -> str:
    if not shutil.which(command[0]):
        raise NpuTtsError(f"The dry run builds its stand-in with `{command[0]}`. Install a C compiler and binutils.")
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise NpuTtsError(f"`{command[0]}` failed while building the dry run's stand-in:\n{done.stderr}")
    return done.stdout


def _build(wheel: Path, folder: Path) -> None:
    folder.mkdir()
    binary = (wheel / wheels.MAIN_LIBRARY).read_bytes()
    named = {name.decode() for name in re.findall(rb"(aclnn\w+|aclStft)GetWorkspaceSize\0", binary)}
    # Without the format-cast operators, whose sizes only CANN can work out, torch-npu takes its older route.
    operators = sorted(name for name in named if not name.startswith("aclnnNpuFormatCast"))
    linked = _tool("nm", "--dynamic", "--undefined-only", *sorted(wheel.glob("*.so")))
    no_ops = {*re.findall(r" U ((?:acl|rt[A-Z]|Hccl|Msprof|_ZNK?2ge)\w*)$", linked, re.MULTILINE), *_LOOKED_UP}
    no_ops |= {f"{name}GetWorkspaceSize" for name in operators}
    no_ops |= {name.decode() for name in re.findall(rb"(aclnn\w+GetMaxWorkspaceSize)\0", binary)}

    runtime = _RUNTIME.read_text()
    no_ops -= {*re.findall(r"\b(acl\w+)\(", runtime), *_CREATORS, *operators}
    counters = ", ".join(name.upper() for name in (*TOTALS, *OTHER_KERNELS))
    source = [
        f"enum {{ {counters}, OPERATORS, COUNTERS = OPERATORS + {len(operators)} }};",
        runtime,
        *(f"int {name}(void) {{ return launch_for_torch_npu(OPERATORS + {i}); }}" for i, name in enumerate(operators)),
        *(f"void *{name}(void) {{ return new_handle(); }}" for name in _CREATORS),
        *(f"int {name}(void) {{ return OK; }}" for name in sorted(no_ops)),
    ]
    (folder / "runtime.c").write_text("\n".join(source))
    (folder / KERNEL_LIST).write_text("\n".join((*OTHER_KERNELS, *operators)))

    link = os.environ.get("CC", "cc"), "-shared", "-fPIC"
    _tool(*link, folder / "runtime.c", "-o", folder / "libascendcl.so", "-Wl,-soname,libascendcl.so")
    for name in _EMPTY_LIBRARIES:  # a look-up in one of these falls through to the library that it depends on
        depend = f"-L{folder}", "-Wl,--no-as-needed,-rpath,$ORIGIN", "-lascendcl"
        _tool(*link, "-x", "c", os.devnull, "-o", folder / f"lib{name}.so", *depend)
