"""The canary and the fallback on the real server, on our pipeline and on stock's."""

import os
import signal
import subprocess

import pytest

from tests.support import free_port, serving_python

pytestmark = [pytest.mark.server, pytest.mark.slow]


def supervise(model, folder, *args):
    """Its status and its log. It is stopped as soon as it is ready."""
    ours = [serving_python(), "-m", "npu_tts"]
    sizes = ["--max-num-seqs", 1, "--canary-timeout", 600]
    command = [*ours, "dry-run", "--", *ours, "serve", model, "--port", free_port(), *sizes, *args]
    variables, log = os.environ | {"HOME": str(folder), "OMP_NUM_THREADS": "1"}, []
    with subprocess.Popen(
        list(map(str, command)), env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout:
            log.append(line)
            if line.startswith("ready"):
                process.send_signal(signal.SIGTERM)
    (folder / "log").write_text("".join(log))
    return process.returncode, "".join(log)


def test_a_model_that_never_stops_is_ready_on_neither_pipeline(checkpoint, tmp_path):
    (tmp_path / "my.yaml").write_text("stages: [{stage_id: 0, allowed_media_domains: [a.example]}]")
    args = "--deploy-config", tmp_path / "my.yaml", "--max-model-len", 512
    status, log = supervise(checkpoint("customvoice", frames=0), tmp_path, *args)
    ours, _, stock = log.partition("Trying once more")
    assert status == 1 and "\nready" not in log, log[-6000:]
    assert "The warm-up request failed" in ours and "the model does not stop" in ours, ours[-6000:]
    assert "Error parsing config" not in ours  # of the tokenizer's stub
    assert "on the stock pipeline" in stock and "the model does not stop" in stock, stock[-6000:]


def test_a_random_base_checkpoint_is_proved_on_stock_without_remote_code(checkpoint, tmp_path):
    args = "--profile", "safe", "--no-trust-remote-code", "--shutdown-timeout", 5
    status, log = supervise(checkpoint("base"), tmp_path, *args)
    assert status == 0 and "profile safe\n" in log and "Canary cloning, 3.2 s clip" in log, log[-6000:]
