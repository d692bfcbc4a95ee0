"""Python runs this at start-up, because the dry run puts this folder first on its command's PYTHONPATH."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any


class _PackageFinder:
    """Lets a Python that has not installed npu-tts import it. It finds no other package of our environment."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        home = str(Path(__file__).parents[3])
        return importlib.machinery.PathFinder.find_spec(name, [home]) if name == "npu_tts" else None


def _run_hidden_sitecustomize() -> None:
    """This file hides the environment's own sitecustomize, if it has one."""
    elsewhere = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if sys.version_info >= (3, 10):  # noqa: UP036  # in older ones the stand-in refuses to open a device
    sys.meta_path.append(_PackageFinder)
    if importlib.util.find_spec("npu_tts.dryrun.startup"):  # it is missing if this Python has an older npu-tts
        importlib.import_module("npu_tts.dryrun.startup").start()
_run_hidden_sitecustomize()
