"""Python runs this at start-up, because the dry run puts this folder first on its command's PYTHONPATH."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def _run_hidden_sitecustomize() -> None:
    """This file hides any that the environment has of its own."""
    elsewhere = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if importlib.util.find_spec("npu_tts"):  # without it the stand-in refuses to open a device, and says why
    from npu_tts.dryrun.hooks import after_import

    after_import("torch_npu")(lambda _: importlib.import_module("npu_tts.dryrun.shadow").attach())
_run_hidden_sitecustomize()
