"""Python runs this at start-up, because the dry run puts this folder first on its command's PYTHONPATH."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any


class _Lender:
    """Lends npu-tts, and nothing else of its environment, to a Python that has not installed it."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        home = str(Path(__file__).parents[3])
        return importlib.machinery.PathFinder.find_spec(name, [home]) if name == "npu_tts" else None


def _run_hidden_sitecustomize() -> None:
    """This file hides any that the environment has of its own."""
    elsewhere = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if sys.version_info >= (3, 10):  # noqa: UP036  # in an older one the stand-in refuses to open a device, and says why
    sys.meta_path.append(_Lender)
    if importlib.util.find_spec("npu_tts.dryrun.inside"):  # an older npu-tts of its own has none
        importlib.import_module("npu_tts.dryrun.inside").start()
_run_hidden_sitecustomize()
