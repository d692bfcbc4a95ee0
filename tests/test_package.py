import os
import shutil
import sys
import zipfile

import pytest

from tests.support import ROOT, read_wav, run


def test_importing_loads_no_torch_and_changes_nothing():
    program = "import os, sys; env = dict(os.environ); import npu_tts, npu_tts.cli, npu_tts.serving"
    assert (
        run(sys.executable, "-c", f"{program}; print('torch' in sys.modules, env == os.environ)").stdout
        == "False True\n"
    )


@pytest.mark.dryrun
def test_the_wheel_works_outside_the_checkout(checkpoint, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build"))
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source)  # by way of the sdist
    shutil.rmtree(source)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"npu_tts"}
        wheel.extractall(site)

    def python(*args):
        return run(sys.executable, *args, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}).stdout

    program = "from npu_tts.config.files import *; p = stage_config('qwen3_tts', chips.A2); print(p, p.is_file())"
    assert python("-c", program) == f"{site}/npu_tts/stage_configs/qwen3_tts.yaml True\n"
    speak = "-m", "npu_tts", "speak", checkpoint(), "Hi", "--max-frames", 3, "--max-length", 256, "-o", "a.wav"
    python("-m", "npu_tts", "dry-run", "--report", "r.json", "--", sys.executable, *speak)
    assert f"{site}/npu_tts/" in (tmp_path / "r.json").read_text()
    assert read_wav(tmp_path / "a.wav").std() > 0.02
