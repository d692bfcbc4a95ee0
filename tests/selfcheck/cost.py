"""What the self-check's child costs at the default sizes, beside a start with no check. Run it under the dry run.

python -m tests.selfcheck.cost MODEL [--no-check]
"""

import gc
import resource
import sys
import tempfile
from pathlib import Path

import torch

from npu_tts.engine import Engine
from npu_tts.engine.device import open_target
from npu_tts.engine.selfcheck.journal import Journal
from npu_tts.engine.selfcheck.spec import EngineSpec
from npu_tts.engine.selfcheck.trials import Examiner
from npu_tts.ops.policy import FastPathPolicy

if __name__ == "__main__":
    gc.freeze()
    settings = {"slots": 8, "max_length": 4096, "chunk_frames": 8}
    spec = EngineSpec.of(Engine, Path(sys.argv[1]), open_target(None, None, fused=True), settings, frozenset())
    with tempfile.NamedTemporaryFile(prefix="journal-") as file:
        journal = Journal(Path(file.name))
        if "--no-check" in sys.argv:
            spec.engine(spec.target(FastPathPolicy()))
        else:
            Examiner(FastPathPolicy(), journal).examine(spec)
    used = resource.getrusage(resource.RUSAGE_SELF)
    print(f"{journal.entry.passed} trials, {used.ru_utime + used.ru_stime:.0f} CPU s")
    print(f"host {used.ru_maxrss / 2**20:.2f} GiB, device {torch.npu.max_memory_reserved() / 2**30:.2f} GiB reserved")
