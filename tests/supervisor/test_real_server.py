"""The canary and the fallback on the real server, on our pipeline and on stock's."""

import os
import signal
import subprocess

import pytest

from tests.bench.commands import SHORT, measured
from tests.support import free_port, serving_python, warm_caches

pytestmark = [pytest.mark.server, pytest.mark.slow]

# A canary is capped at 40 frames instead of 256, because stock takes most of a second for a frame under the dry run.
SHORT_CANARIES = (
    "import runpy; from npu_tts.supervisor import canary; canary._CAP_SECONDS, canary._CAP_FRAMES = 1, 40; "
    "runpy.run_module('npu_tts', run_name='__main__')"
)


def supervise(model, folder, *args, when_ready=lambda url: None):
    """Its status and its log. Once it is ready, `when_ready` is called and it is stopped."""
    ours = [serving_python(), "-m", "npu_tts"]
    sizes = ["--max-num-seqs", 1, "--canary-timeout", 600]
    command = [*ours, "dry-run", "--", ours[0], "-c", SHORT_CANARIES, "serve", model]
    command += ["--port", free_port(), *sizes, *args]
    variables, log = os.environ | warm_caches() | {"HOME": str(folder), "OMP_NUM_THREADS": "1"}, []
    with (
        (folder / "log").open("w") as errors,
        subprocess.Popen(
            list(map(str, command)), env=variables, stdout=subprocess.PIPE, stderr=errors, text=True
        ) as process,
    ):
        for line in process.stdout:
            log.append(line)
            if line.startswith("ready"):
                try:
                    when_ready(line.split()[1].rstrip(","))
                finally:
                    process.send_signal(signal.SIGTERM)
    return process.returncode, "\n".join([(folder / "log").read_text(errors="replace"), *log])


def test_a_model_that_never_stops_is_ready_on_neither_pipeline(checkpoint, tmp_path):
    (tmp_path / "my.yaml").write_text("stages: [{stage_id: 0, allowed_media_domains: [a.example]}]")
    args = "--deploy-config", tmp_path / "my.yaml", "--max-model-len", 512
    status, log = supervise(checkpoint("customvoice", frames=0), tmp_path, *args)
    ours, _, stock = log.partition("Trying once more")
    assert status == 1 and "\nready" not in log, log[-6000:]
    assert "The warm-up request failed" in ours and "the model does not stop" in ours, ours[-6000:]
    assert "Error parsing config" not in ours  # of the tokenizer's stub
    assert "on the stock pipeline" in stock and "the model does not stop" in stock, stock[-6000:]


def test_stock_passes_the_canaries_without_remote_code_and_can_be_measured(checkpoint, clip, tmp_path):
    runs, args = [], ("--profile", "safe", "--no-trust-remote-code", "--shutdown-timeout", 5)

    def bench(url):
        flags = "-c", 2, *SHORT, "--max-frames", 40, "--ref-audio", clip, "--body", '{"x_vector_only_mode": true}'
        runs.append(measured("--url", url, *flags)["runs"]["server"])

    status, log = supervise(checkpoint("base", frames=12, codebooks=16), tmp_path, *args, when_ready=bench)
    assert status == 0 and "profile safe\n" in log and "Canary cloning, 3.2 s clip" in log, log[-6000:]
    (run,) = runs
    assert [row["audio_s"] for row in run["levels"][0]["requests"]] == pytest.approx([12 * 0.08] * 2, abs=0.17)
    assert (run["evidence"], run["versions"]) == ("unknown", {"server": "0.30.0"})
    assert run["model"] == str(checkpoint("base", frames=12, codebooks=16))
