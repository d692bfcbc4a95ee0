"""Stops a Python of the command whose torch-npu is not the one that the stand-in was built for."""

import importlib.machinery
import os
import sys
from pathlib import Path
from typing import Any

VARIABLE = "NPU_TTS_DRY_RUN_WHEEL"
MAIN_LIBRARY = "libtorch_npu.so"


class _Guard:
    """Another release would not find its operators in the stand-in, and would not behave as it does on a card."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "torch_npu" else None
        if spec and spec.origin and VARIABLE in os.environ:
            here, fitted = Path(spec.origin).with_name("lib"), Path(os.environ[VARIABLE])
            if (here / MAIN_LIBRARY).stat().st_size != (fitted / MAIN_LIBRARY).stat().st_size:
                raise ImportError(
                    f"dry run: the stand-in is for the torch-npu in {fitted.parent}, and this Python has another. "
                    f"Make it the command: npu-tts dry-run -- {sys.executable} ..."
                )


def watch() -> None:
    sys.meta_path.insert(0, _Guard())
