"""The package as pip installs it, in an environment that has its dependencies and has never seen the checkout."""

import json
import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import yaml

from npu_tts.config import omni
from tests.config.samples import A2, QWEN
from tests.support import ROOT, assert_same_audio, read_wav, run


def test_importing_loads_no_torch_and_changes_nothing():
    program = "import os, sys; env = dict(os.environ); import npu_tts, npu_tts.cli, npu_tts.serving"
    assert (
        run(sys.executable, "-c", f"{program}; print('torch' in sys.modules, env == os.environ)").stdout
        == "False True\n"
    )


def environment(folder):
    """Its site-packages: links to those of this one, but for ours and the hook of its editable install."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "npu_tts" not in path.name and path.name != "__pycache__":
            (site / path.name).symlink_to(path)
    return site


def wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", source)  # by way of the sdist
    return next(source.glob("dist/*.whl"))


def git_url(source):
    author = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for command in (("init",), ("add", "."), (*author, "commit", "-m", "All")):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.dryrun
@pytest.mark.parametrize("package", [wheel, git_url])
def test_it_works_when_installed_outside_the_checkout(package, checkpoint, on_cpu, tmp_path):
    source, site = tmp_path / "source", environment(tmp_path / "env")
    left_out = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "dist")
    shutil.copytree(ROOT, source, symlinks=True, ignore=left_out)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables |= {"PATH": f"{tmp_path}/env/bin:{os.environ['PATH']}", "NPU_TTS_CACHE": str(tmp_path / "cache")}

    def shell(*command, **options):
        return run(*command, cwd=tmp_path, env=variables, **options)

    assert "No module named 'npu_tts'" in shell("python", "-c", "import npu_tts", check=False).stderr
    before = set(site.iterdir())
    shell("python", "-m", "pip", "--isolated", "install", "--no-index", "--no-build-isolation", package(source))
    shutil.rmtree(source)
    ours, record = sorted(set(site.iterdir()) - before)
    assert ours.name == "npu_tts" and any(record.rglob("LICENSE"))
    assert files_of(ours) == files_of(ROOT / "npu_tts")
    assert shutil.which("npu-tts", path=variables["PATH"]) == str(tmp_path / "env" / "bin" / "npu-tts")
    assert shell("python", "-c", "import npu_tts; print(*npu_tts.__path__)").stdout == f"{ours}\n"

    resolved = shell("npu-tts", "config", "resolve", QWEN.hub_id, "--chip", "910B3", "--omni-version", "0.30").stdout
    assert yaml.safe_load(resolved) == omni.resolve(QWEN, A2, 30).config
    assert "pipeline: npu_tts_spark_tts" in shell("npu-tts", "config", "resolve", "Spark-TTS-0.5B").stdout  # a port

    speak = "npu-tts", "speak", checkpoint(), "Hi", "--seed", 1, "--max-frames", 3, "--max-length", 256
    shell(*speak, "--device", "cpu", "-o", "cpu.wav")
    assert_same_audio(read_wav(tmp_path / "cpu.wav"), on_cpu().speak("Hi", seed=1, max_frames=3).audio)

    shell("npu-tts", "dry-run", "--report", "report.json", "--", *speak, "-o", "npu.wav")
    assert json.loads((tmp_path / "report.json").read_text())["replays"] > 3
    assert read_wav(tmp_path / "npu.wav").std() > 0.02


def files_of(folder):
    """With those behind a link, and without Python's caches."""
    found = (Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names)
    return {path.relative_to(folder) for path in found if path.suffix != ".pyc"}
