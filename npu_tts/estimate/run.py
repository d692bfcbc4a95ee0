"""Runs an estimate in a child process on the stand-in, and returns its result."""

import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

from npu_tts.bench.traces import Json
from npu_tts.dryrun import launcher
from npu_tts.errors import InputError, NpuTtsError
from npu_tts.estimate.spec import EstimateSpec
from npu_tts.platform.chips import parse_chip

_SHOWN = 2000  # characters of a failed child's output


def estimate(spec: EstimateSpec) -> Json:
    with tempfile.TemporaryDirectory(prefix="npu-tts-") as folder:
        asked, answer = Path(folder, "spec"), Path(folder, "answer")
        asked.write_bytes(pickle.dumps(spec))
        command = sys.executable, "-m", "npu_tts.estimate", str(os.getpid()), folder
        # The child must import the same modules as we do. Its time is that of one thread, so torch may have no others.
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1", "OMP_NUM_THREADS": "1"}
        status, output = launcher.run_without_values(command, parse_chip(spec.chip), variables)
        if not answer.exists():
            raise NpuTtsError(f"The estimate's process ended with status {status}:\n{output[-_SHOWN:]}")
        found = json.loads(answer.read_bytes())
    if "error" in found:
        raise (InputError if found["bad_input"] else NpuTtsError)(found["error"])
    return found
