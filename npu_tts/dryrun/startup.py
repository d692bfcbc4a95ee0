"""Sets up each Python process of the command when it starts.

That Python may lack the dependencies of npu-tts, so the modules that it loads import only the standard library and
torch. They do not import torch before the program does.
"""

import gc
import importlib
import os
from pathlib import Path
from typing import Any

from npu_tts.dryrun import counters, cuda_imports, transfer, wheels
from npu_tts.platform import host
from npu_tts.platform.imports import after_import


def _skip_the_search_for_cann(collect_env: Any) -> None:
    """With no ASCEND_HOME_PATH, each import of torch-npu would walk the whole working directory to give this answer."""
    if not os.environ.get("ASCEND_HOME_PATH"):
        collect_env.get_cann_version = lambda: "not known"


def _attach(torch_npu: Any) -> None:
    mode = "no_values" if os.environ.get(counters.NO_VALUES_VARIABLE) else "dispatch"
    importlib.import_module(f"npu_tts.dryrun.{mode}").attach()
    gc.freeze()  # otherwise each full collection, and the one at exit, visits all the objects of torch's modules


def start() -> None:
    if folder := os.environ.pop(host.UNCOUNTED_VARIABLE, None):
        counters.create(Path(folder), counters.kernel_names(counters.run_folder()))
        os.environ[host.DRY_RUN_VARIABLE] = folder
    after_import("torch_npu.utils.collect_env")(_skip_the_search_for_cann)
    after_import("torch_npu")(_attach)
    after_import("vllm.plugins")(lambda _: importlib.import_module("npu_tts.dryrun.vllm_patches").install())
    cuda_imports.watch()
    wheels.watch()
    transfer.watch()
