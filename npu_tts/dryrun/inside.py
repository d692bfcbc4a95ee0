"""Sets up each Python process of the command, at its start. Nothing here imports torch before the program does."""

import importlib
import os
from pathlib import Path
from typing import Any

from npu_tts.dryrun import cuda_imports, report, transfer, wheels
from npu_tts.platform import host
from npu_tts.platform.imports import after_import


def _skip_the_search_for_cann(collect_env: Any) -> None:
    """With no ASCEND_HOME_PATH, each import of torch-npu would walk the whole working directory to give this answer."""
    if not os.environ.get("ASCEND_HOME_PATH"):
        collect_env.get_cann_version = lambda: "not known"


def start() -> None:
    if folder := os.environ.pop(host.UNCOUNTED_VARIABLE, None):
        os.environ.update(report.counted_apart(Path(folder)))
    after_import("vllm.plugins")(lambda _: importlib.import_module("npu_tts.dryrun.vllm_patches").install())
    after_import("torch_npu.utils.collect_env")(_skip_the_search_for_cann)
    after_import("torch_npu")(lambda _: importlib.import_module("npu_tts.dryrun.shadow").attach())
    cuda_imports.watch()
    wheels.watch()
    transfer.watch()
