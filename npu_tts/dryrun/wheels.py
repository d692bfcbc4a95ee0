"""Which torch-npu the stand-in must fit: the command's, which may be in another environment than npu-tts."""

import importlib.abc
import importlib.machinery
import importlib.util
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from npu_tts.errors import InputError
from npu_tts.platform.host import run_briefly

VARIABLE = "NPU_TTS_DRY_RUN_WHEEL"
MAIN_LIBRARY = "libtorch_npu.so"

_ASK = "import importlib.util as u; print('\\ntorch_npu is in', u.find_spec('torch_npu').origin)"


def libraries_for(program: str) -> Path:
    """The folder of torch-npu's libraries in `program`, if that is a Python, or else in this one."""
    found = Path(shutil.which(program) or "").absolute()
    if re.fullmatch(r"python[\d.]*", found.name) and found != Path(sys.executable):
        answer = re.search(r"^torch_npu is in (.+)$", run_briefly([str(found), "-c", _ASK], 60)[1], re.MULTILINE)
        if not answer:
            raise InputError(
                f"{found} has no torch-npu. Install a CPU build of torch 2.13 or 2.10 there, and the same release of "
                "torch-npu. It does not need npu-tts."
            )
        return Path(answer[1]).with_name("lib")
    spec = importlib.util.find_spec("torch_npu")
    if spec is None or spec.origin is None:
        raise InputError(
            "The dry run needs torch-npu. Install a CPU build of torch 2.13 or 2.10, then npu-tts's `dryrun` extra."
        )
    return Path(spec.origin).with_name("lib")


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
