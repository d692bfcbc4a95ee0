"""A package outside ours adds a model by an entry point."""

import json
import os
import shutil
import sys

import numpy as np
import pytest

from tests.serving.server import serve
from tests.support import NPU_TTS, ROOT, dry_run, read_wav, run


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    """A checkpoint of the example, and the PYTHONPATH on which pip has installed it."""
    folder = tmp_path_factory.mktemp("outside")
    source = shutil.copytree(ROOT / "examples/hum_tts", folder / "source")
    run(
        sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", folder / "site", source
    )
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps({"model_type": "qwen2", "hums": True}))
    return folder / "model", path_with(folder / "site")


def path_with(folder):
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))}


def assert_hums_a_fifth(audio):
    """Of the text "07", in frames of 80 ms."""
    assert (np.abs(np.fft.rfft(audio.reshape(2, 1280), 16000)).argmax(1) == [220, 330]).all()


@pytest.mark.dryrun
def test_it_speaks_as_graphs_and_gets_a_config(outside, tmp_path):
    model, variables = outside
    options = {"env": os.environ | variables, "cwd": tmp_path}
    _, report = dry_run(tmp_path, *NPU_TTS, "speak", model, "07", "--max-length", 256, "-o", "a.wav", **options)
    assert_hums_a_fifth(read_wav(tmp_path / "a.wav"))
    assert report["replays"] > 2
    assert "pipeline: npu_tts_hum" in run(*NPU_TTS, "config", "resolve", model, **options).stdout
    assert run(*NPU_TTS, "config", "resolve", model, check=False).returncode == 2


@pytest.mark.slow
def test_it_is_served(outside, checkpoint, tmp_path):
    """vLLM wants a tokenizer, whatever the model."""
    model = shutil.copytree(outside[0], tmp_path / "model")
    for file in (checkpoint("spark-tts") / "LLM").glob("tokenizer*"):
        shutil.copy(file, model)
    with serve(model, tmp_path, "--max-num-seqs 1 --max-model-len 256", **outside[1]) as server:
        assert_hums_a_fifth(server.audio(input="07"))


@pytest.mark.parametrize(("target", "cause"), [("gone:PORT", "No module named 'gone'"), ("os:sep", "must be a Port")])
def test_a_broken_package_costs_only_its_own_model(tmp_path, target, cause):
    (tmp_path / "bad-1.dist-info").mkdir()
    (tmp_path / "bad-1.dist-info/METADATA").write_text("Name: bad\nVersion: 1\n")
    (tmp_path / "bad-1.dist-info/entry_points.txt").write_text(f"[npu_tts.models]\nbad = {target}\n")
    done = run(*NPU_TTS, "config", "resolve", "SparkAudio/Spark-TTS-0.5B", env=os.environ | path_with(tmp_path))
    assert "npu_tts_spark_tts" in done.stdout
    assert f"{target} registers is left out" in done.stderr and cause in done.stderr
