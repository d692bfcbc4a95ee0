"""What the self-check's child costs at the default sizes, beside a start with no check. Run it under the dry run.

python -m tests.selfcheck.cost MODEL [--no-check]
"""

import gc
import resource
import sys
import tempfile
from pathlib import Path

import torch

from npu_tts.engine.device import open_target, with_defaults
from npu_tts.engine.selfcheck.journal import Journal
from npu_tts.engine.selfcheck.trials import TrialPolicy
from npu_tts.engine.spec import EngineSpec
from npu_tts.models.families import port_of
from npu_tts.ops.policy import FastPathPolicy
from npu_tts.options import Options

if __name__ == "__main__":
    gc.freeze()
    folder = Path(sys.argv[1])
    spec = EngineSpec(port_of(folder).family, folder, with_defaults(Options()))
    with tempfile.NamedTemporaryFile(prefix="journal-") as file:
        journal = Journal(Path(file.name))
        if "--no-check" in sys.argv:
            spec.build(open_target(spec.options))
        else:
            TrialPolicy(FastPathPolicy(), journal).examine(spec)
    used = resource.getrusage(resource.RUSAGE_SELF)
    print(f"{journal.entry.passed} trials, {used.ru_utime + used.ru_stime:.0f} CPU s")
    print(f"host {used.ru_maxrss / 2**20:.2f} GiB, device {torch.npu.max_memory_reserved() / 2**30:.2f} GiB reserved")
