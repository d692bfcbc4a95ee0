"""Runs `on_npu.py` on the real torch-npu, and with it the tiny models on transformers 5 and torch 2.10."""

import re
import sys

import pytest

from tests.support import NPU_TTS, ROOT, dry_run, run, serving_python

pytestmark = pytest.mark.dryrun
STFT = "tests/porting/stft_on_npu.py"
_SPOILED = """
import torch, npu_tts
norm, x = torch.nn.RMSNorm(32).npu(), torch.ones(2, 32).npu()
print(npu_tts.optimize(norm))
with torch.no_grad():
    assert torch.allclose(norm(x).cpu(), torch.ones(2, 32))
"""


def checks(folder, chip, python, *selection, files=("tests/porting/on_npu.py", STFT)):
    command = python, "-m", "pytest", "-xq", *files, *selection
    done, report = dry_run(folder, *command, chip=chip, python=python, cwd=ROOT)
    assert re.search(r"^\d+ passed", done.stdout, re.MULTILINE), done.stdout
    fallbacks = [found for found in report["findings"] if found["kind"] == "cpu_fallback"]
    assert all("in torch.istft" in found["detail"] for found in fallbacks)  # on 310P, where a test declines it
    assert not [found for found in report["findings"] if found["kind"] == "contract_violation"]


def test_910b(tmp_path):
    checks(tmp_path, "910B3", sys.executable, "-k", "not depth")


@pytest.mark.slow
def test_310p(tmp_path):
    checks(tmp_path, "310P", sys.executable, "-k", "not halved and not depth")


@pytest.mark.server
@pytest.mark.slow
def test_a3_on_transformers_5(tmp_path):
    others = [f"tests/porting/test_{name}.py" for name in ("transformers", "lifecycle", "speech_models", "spelled_out")]
    checks(tmp_path, "A3", serving_python(), *others, "-k", "not greedy and not test_tracing")


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "selection"), [("310P", "halved or depth"), ("910B3", "depth")])
def test_the_launches(tmp_path, chip, selection):
    checks(tmp_path, chip, sys.executable, "-k", selection)


@pytest.mark.slow
def test_the_stft_on_950_which_has_none(tmp_path):
    checks(tmp_path, "950", sys.executable, files=[STFT])


@pytest.mark.slow
def test_a_vendor_implementation_that_fails_its_trial_is_not_used(tmp_path):
    done = run(*NPU_TTS, "dry-run", "--fault", "wrong:npu_rms_norm", "--", sys.executable, "-c", _SPOILED)
    assert "implementation: reference on 910B in float32 (npu_rms_norm was" in done.stdout
    assert "from its reference on an example" in done.stderr
