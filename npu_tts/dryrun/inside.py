"""Sets up each Python process of the command, at its start. Nothing here imports torch before the program does."""

import importlib

from npu_tts.dryrun import cuda_imports, transfer, wheels
from npu_tts.platform.imports import after_import


def start() -> None:
    after_import("torch_npu")(lambda _: importlib.import_module("npu_tts.dryrun.shadow").attach())
    cuda_imports.watch()
    wheels.watch()
    transfer.watch()
