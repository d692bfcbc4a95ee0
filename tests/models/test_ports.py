"""A package outside ours adds a model by an entry point."""

import json
import os
import re
import shutil
import sys

import numpy as np
import pytest

from npu_tts.config import ports
from tests.serving.server import serve, supervised
from tests.support import NPU_TTS, ROOT, dry_run, in_one_python, python_path, read_wav, run


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    """A checkpoint of the example, and the PYTHONPATH on which pip has installed it."""
    folder = tmp_path_factory.mktemp("outside")
    source = shutil.copytree(ROOT / "examples/hum_tts", folder / "source")
    run(
        sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", folder / "site", source
    )
    run(*NPU_TTS, "make-checkpoint", "hum", folder / "model", env=os.environ | path_with(folder / "site"))
    return folder / "model", path_with(folder / "site")


def path_with(folder):
    return {"PYTHONPATH": python_path(folder)}


def assert_hums_a_fifth(audio):
    """Of the text "07", in frames of 80 ms."""
    assert (np.abs(np.fft.rfft(audio.reshape(2, 1280), 16000)).argmax(1) == [220, 330]).all()


COMMANDS = (
    "speak MODEL 07 --max-length 256 -o whole.wav",
    "speak MODEL 07 --max-length 256 --stream -o streamed.wav",
    "bench MODEL -c 2 --requests 2 --max-length 256 -o bench.json",
    "profile record MODEL 0707 --max-length 256 -o capture",
    "verify MODEL --batch-size 2 --max-length 512 --frames 2 --speeches 1 -o verify",
    "config resolve MODEL -o deploy.yaml",
    "config lint deploy.yaml --model MODEL",
)
DOCTOR = "from npu_tts.doctor import model; print(*model.checks(sys.argv[1]))"


@pytest.mark.parametrize("dry", [False, pytest.param(True, marks=pytest.mark.dryrun)], ids=["CPU", "dry run"])
@pytest.mark.heavy
def test_every_command_takes_it(outside, tmp_path, dry):
    model, variables = outside
    command, options = in_one_python(COMMANDS, model, DOCTOR), {"env": os.environ | variables, "cwd": tmp_path}
    done, counts = dry_run(tmp_path, *command, **options) if dry else (run(*command, **options), None)
    for name in ("whole.wav", "streamed.wav"):
        assert_hums_a_fifth(read_wav(tmp_path / name))
    assert not dry or counts["replays"] > 100
    assert json.loads((tmp_path / "bench.json").read_text())["complete"]
    assert any((tmp_path / "capture").iterdir()) and "vocoder" in done.stdout
    report = json.loads((tmp_path / "verify/report.json").read_text())
    assert report["passed"] and {"latents", "audio"} <= set(report["checks"][0]["measures"])
    assert "pipeline: npu_tts_hum" in (tmp_path / "deploy.yaml").read_text()
    assert "has the layout of hum" in done.stdout
    assert run(*NPU_TTS, "config", "resolve", model, check=False).returncode == 2


@pytest.mark.slow
def test_it_is_served(outside, tmp_path):
    with serve(outside[0], tmp_path, "--max-num-seqs 1 --max-model-len 256", **outside[1]) as server:
        assert_hums_a_fifth(server.audio(input="07"))
    assert "Canary streamed" in supervised(outside[0], HOME=str(tmp_path), **outside[1])


def test_only_a_ports_own_folder_names_it():
    """Only files that describe the stock servers, with their faults and limits, may also name a port."""
    allowed = ("config/omni/", "config/sglang/", "config/stock_pipelines.py", "dryrun/stock_kernels.py")
    allowed += ("doctor/packages.py", "profiler/advice.py", "platform/chips.py", "platform/releases.py")
    allowed += ("dryrun/reported_faults.py",)
    names = {"qwen3_tts": "qwen3.tts", "voxcpm": "voxcpm", "spark_tts": "spark", "piper": "piper"}
    names["cosyvoice"] = "cosyvoice"
    assert {port.name for port in ports.registered()} == set(names)
    files = {str(path.relative_to(ROOT / "npu_tts")): path.read_text() for path in (ROOT / "npu_tts").rglob("*.py")}
    assert [
        (file, port)
        for file, text in files.items()
        for port, pattern in names.items()
        if re.search(pattern, text, re.IGNORECASE) and not file.startswith((f"models/{port}/", *allowed))
    ] == []


@pytest.mark.parametrize(("target", "cause"), [("gone:PORT", "No module named 'gone'"), ("os:sep", "must be a Port")])
def test_a_broken_package_costs_only_its_own_model(tmp_path, target, cause):
    (tmp_path / "bad-1.dist-info").mkdir()
    (tmp_path / "bad-1.dist-info/METADATA").write_text("Name: bad\nVersion: 1\n")
    (tmp_path / "bad-1.dist-info/entry_points.txt").write_text(f"[npu_tts.models]\nbad = {target}\n")
    done = run(*NPU_TTS, "config", "resolve", "SparkAudio/Spark-TTS-0.5B", env=os.environ | path_with(tmp_path))
    assert "npu_tts_spark_tts" in done.stdout
    assert f"{target} registers is left out" in done.stderr and cause in done.stderr
