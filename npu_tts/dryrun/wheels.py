"""Which torch-npu the stand-in must fit: the command's, which may be in another environment than npu-tts."""

import importlib.abc
import importlib.machinery
import logging
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from npu_tts.errors import InputError
from npu_tts.platform import torch_pair
from npu_tts.platform.host import run_briefly

logger = logging.getLogger(__name__)

VARIABLE = "NPU_TTS_DRY_RUN_WHEEL"
MAIN_LIBRARY = "libtorch_npu.so"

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
    """The folder of torch-npu's libraries in `program`, if that is a Python, or else in this one."""
    python = Path(shutil.which(program) or "").absolute()
    if re.fullmatch(r"python[\d.]*", python.name) and python != Path(sys.executable):
        origins = dict(re.findall(r"^(\w+) is in (/.+)$", run_briefly([str(python), "-c", _ASK], 60)[1], re.MULTILINE))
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


class _Guard(importlib.abc.MetaPathFinder):
    """Another release would miss operators in the stand-in, and take other routes than on a card."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "torch_npu" else None
        if spec and spec.origin and VARIABLE in os.environ:
            here, fitted = Path(spec.origin).with_name("lib"), Path(os.environ[VARIABLE])
            if (here / MAIN_LIBRARY).stat().st_size != (fitted / MAIN_LIBRARY).stat().st_size:
                raise ImportError(
                    f"dry run: the stand-in fits the torch-npu in {fitted.parent}, and this Python has another. "
                    f"Make it the command: npu-tts dry-run -- {sys.executable} ..."
                )


def watch() -> None:
    sys.meta_path.insert(0, _Guard())
