"""`npu-tts serve` around the real server."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.support import free_port, serving_python, warm_caches

pytestmark = [pytest.mark.server, pytest.mark.slow]


@pytest.mark.parametrize("name", ["base", "voxcpm-1.5"])
def test_it_is_proved_and_falls_back_when_its_stage_hangs(checkpoint, tmp_path, name):
    """The stage is stopped as soon as it has answered one canary. VoxCPM 1.5's safe profile is our plain path.

    The server's watchdog finds the hang before the canary's deadline, as it does with the default settings.
    """
    ours = [serving_python(), "-m", "npu_tts"]
    sizes = ["--max-num-seqs", "1", "--max-model-len", "512", "--canary-timeout", "600"]
    sizes += ["--hf-overrides", '{"flow_steps": 2, "chunk_frames": 2}'] * (name != "base")
    command = [
        *ours,
        "dry-run",
        "--",
        *ours,
        "serve",
        checkpoint(name, codebooks=16),
        "--host",
        "127.0.0.1",
        "--port",
        free_port(),
        *sizes,
    ]
    variables = os.environ | warm_caches() | {"HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
    process = subprocess.Popen(
        list(map(str, command)), env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    log, seen = [], set()
    try:
        for line in process.stdout:
            log.append(line)
            seen |= set(psutil.Process(process.pid).children(recursive=True)) if "Canary" in line else set()
            if name != "base" and line.startswith("Canary warm-up") and "Trying once more" not in "".join(log):
                next(each for each in seen if "StageEngine" in " ".join(each.cmdline())).suspend()
            if line.startswith("ready"):
                process.send_signal(signal.SIGTERM)
        text = "".join(log)
        assert process.wait(60) == 0, text[-6000:]
    finally:
        alive = psutil.wait_procs(seen, 1)[1]
        for each in (process, *alive):
            each.kill()
    assert alive == []
    assert "The config has no error" in text and "Canary cloning, 3.2 s clip" in text
    assert f"profile {'latency' if name == 'base' else 'safe'}\n" in text
    if name != "base":
        assert "The server hangs" in text and "stage_engine_core_proc.py" in text.partition("The stacks of")[2]
