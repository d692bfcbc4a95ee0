"""Builds the libraries that torch-npu expects from CANN, for the torch-npu that the command will use."""

import atexit
import hashlib
import logging
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from npu_tts.dryrun import wheels
from npu_tts.dryrun.counters import OTHER_KERNELS, TOTALS
from npu_tts.errors import InputError, NpuTtsError
from npu_tts.platform import child, torch_pair
from npu_tts.platform.host import cache_folder

logger = logging.getLogger(__name__)

KERNEL_LIST = "kernels.txt"  # the name of each counter after the totals

_CHECKSUM = "checksum"
_RUNTIME = Path(__file__).with_name("runtime.c")
_EMPTY_LIBRARIES = (
    *("acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph", "hccl", "nnopbase", "opapi"),
    *("ascend_dump", "ascendsk"),  # for static kernels and super kernels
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
    *("aclopStartDumpArgs", "aclopStopDumpArgs", "aclnnReselectStaticKernel", "aclnnReselectStaticKernelWithPath"),
    *("aclskScopeBegin", "aclskScopeEnd", "aclskOptimize"),
    *(f"aclprof{step}" for step in ("Init", "SetConfig", "Start", "Stop", "DestroyConfig", "Finalize")),
)
_PACKAGES = "torch", "torch_npu"
_ASK = f"""
import importlib.util
for spec in filter(None, map(importlib.util.find_spec, {_PACKAGES})):
    print("\\n" + spec.name, "is in", spec.origin)
"""
_INSTALL = (
    "Install a CPU build of torch 2.10, 2.13 or 2.14 and the same release of torch-npu, in one command: "
    "pip install torch==2.13.0 torch-npu==2.13.0"
)


def libraries_for(program: str) -> Path:
    """The folder of torch-npu's libraries in `program` if that is a Python, or else in this Python."""
    python = Path(shutil.which(program) or "").absolute()
    if re.fullmatch(r"python[\d.]*", python.name) and python != Path(sys.executable):
        origins = dict(re.findall(r"^(\w+) is in (/.+)$", child.run([str(python), "-c", _ASK], 60)[1], re.MULTILINE))
        folders = {name: Path(origin).parent for name, origin in origins.items()}
    else:
        python = Path(sys.executable)
        folders = {name: folder for name in _PACKAGES if (folder := torch_pair.folder_of(name))}
    if missing := next((name for name in reversed(_PACKAGES) if name not in folders), None):
        raise InputError(f"The dry run needs torch-npu, and {python} has no {missing.replace('_', '-')}. {_INSTALL}")
    torch, npu = (torch_pair.version_of(folders[name]) for name in _PACKAGES)
    if torch and npu and (fault := torch_pair.fault(torch, npu, folders["torch"], folders["torch_npu"])):
        if fault.fatal:
            raise InputError(f"{fault.message} The dry run cannot start in {python}. {fault.fix}")
        logger.warning("%s %s", fault.message, fault.fix)
    return folders["torch_npu"] / "lib"


def stand_in(wheel: Path | None = None) -> Path:
    """The folder of the stand-in for the torch-npu libraries in `wheel`. It is built on first use, and kept."""
    wheel = wheel or libraries_for(sys.executable)
    stat = (wheel / wheels.MAIN_LIBRARY).stat()
    recipe = repr((str(wheel), stat.st_size, stat.st_mtime_ns, TOTALS, OTHER_KERNELS)).encode()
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
    with FileLock(folder.with_suffix(".lock")):
        if not _is_whole(folder):  # another first run may have built it while this one waited
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            _build(wheel, folder)
            (folder / _CHECKSUM).write_bytes(_checksum(folder))


def _tool(*command: str | Path) -> str:
    if not shutil.which(command[0]):
        raise NpuTtsError(f"The dry run builds its stand-in with `{command[0]}`. Install a C compiler and binutils.")
    status, output = child.run(command)
    if status:
        raise NpuTtsError(f"`{command[0]}` failed while building the dry run's stand-in:\n{output}")
    return output


def _build(wheel: Path, folder: Path) -> None:
    binary = (wheel / wheels.MAIN_LIBRARY).read_bytes()
    named = {name.decode() for name in re.findall(rb"(aclnn\w+|aclStft)GetWorkspaceSize\0", binary)}
    # Without the format-cast operators, whose sizes only CANN can work out, torch-npu takes its older route.
    operators = sorted(name for name in named if not name.startswith("aclnnNpuFormatCast"))
    linked = _tool("nm", "--dynamic", "--undefined-only", *sorted(wheel.glob("*.so")))
    no_ops = {*re.findall(r" U ((?:acl|rt[A-Z]|Hccl|Msprof|_ZNK?2ge)\w*)$", linked, re.MULTILINE), *_LOOKED_UP}
    no_ops |= {name.decode() for name in re.findall(rb"(aclnn\w+GetMaxWorkspaceSize)\0", binary)}

    runtime = _RUNTIME.read_text()
    sizers = [f"{name}GetWorkspaceSize" for name in operators]
    no_ops -= {*re.findall(r"\b(acl\w+)\(", runtime), *_CREATORS, *operators, *sizers}
    counters = ", ".join(name.upper() for name in (*TOTALS, *OTHER_KERNELS))
    source = [
        f"enum {{ {counters}, OPERATORS, TIMES = OPERATORS + {len(operators)}, COUNTERS = TIMES + 3 }};",
        runtime,
        *(f"int {name}(void) {{ return launch_for_torch_npu(OPERATORS + {i}); }}" for i, name in enumerate(operators)),
        *(f'int {name}(void *first, ...) __attribute__((alias("take_arguments")));' for name in sizers),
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
