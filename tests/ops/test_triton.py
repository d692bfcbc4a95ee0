"""Our Triton kernels in the interpreter and through each vendor's compiler, and what happens without Triton."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import try_to_load_from_cache

from npu_tts import InputError
from npu_tts.engine.device import open_target
from npu_tts.ops.triton.runners import installed
from npu_tts.options import Options
from npu_tts.platform.chips import CHIPS, names, parse_chip
from tests.support import ROOT, dry_run, python_path, run

ENV = Path(os.environ.get("TRITON_ENV", ROOT / ".venv-triton")).absolute()
CHECK = ROOT / "kernels" / "compile_check.py"
TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_TARGET = "Ascend910_9363"  # kernels/README.md says so
FAMILIES = names(triton=True)
REFUSALS = """
import dataclasses, types, compile_check as check
from npu_tts.ops.triton.runners import installed
operator, implementation, _, call = next(case for case in check.cases("910B") if case[0].name == "snake")
launch = implementation.kernel(*operator.calls(call)[0])
print(check.ascend_fault(dataclasses.replace(launch, constants={"ROWS": 1, "COLUMNS": 32768}), "Ascend910B3"))
for kind in "cuda", "npu":
    print(installed(types.SimpleNamespace(type=kind, index=0)))
"""


def in_triton_env(*args, upstream=False, cwd=ROOT, **variables):
    """With triton-ascend, or with `upstream` Triton."""
    if not (ENV / ("cuda" if upstream else "bin")).exists():
        pytest.fail(f"There is no such Triton environment. Run `make {'test-slow' if upstream else 'triton-env'}`.")
    path = python_path(*[ENV / "cuda"] * upstream, ROOT)
    return run(ENV / "bin" / "python", *args, cwd=cwd, env=os.environ | {"PYTHONPATH": path, **variables}).stdout


def passed(report):
    return {tuple(line.split()[1:4]) for line in report.splitlines() if line.startswith("ok ")}


@pytest.mark.triton
@pytest.mark.parametrize("upstream", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_in_the_interpreter(checkpoint, upstream):
    report = in_triton_env("-m", "pytest", "-q", "tests/ops/interpreted.py", upstream=upstream, TRITON_INTERPRET="1")
    assert re.search(r"^\d\d+ passed in", report, re.MULTILINE), report


@pytest.mark.triton
def test_huaweis_compiler_takes_every_kernel():
    assert len(passed(in_triton_env(CHECK, "--chip", "910B", "--dtype", "bfloat16"))) == 12


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_huaweis_compiler_in_each_dtype_for_each_family_that_is_listed(family):
    assert len(passed(in_triton_env(CHECK, "--chip", family))) == 12 * 3


@pytest.fixture(scope="module")
def refusals():
    return in_triton_env("-c", REFUSALS, cwd=CHECK.parent).splitlines()


@pytest.mark.triton
def test_the_compile_check_can_fail(refusals):
    assert re.fullmatch(r"ub overflow: \d+ KiB of 192", refusals[0])


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_huaweis_compiler_for_each_other_chip(family):
    socs = [chip.soc for chip in CHIPS if chip.family.name == family and chip != parse_chip(family)]
    socs = [soc for soc in socs if soc != NO_TARGET]
    report = in_triton_env(CHECK, "--dtype", "bfloat16", *(f"--chip={soc}" for soc in socs))
    assert len(passed(report)) == 12 * len(socs) > 0


@pytest.mark.slow
def test_huaweis_compiler_has_no_target_for_one_chip():
    with pytest.raises(AssertionError, match=f"Cannot find option named '{NO_TARGET}'"):
        in_triton_env(CHECK, "--chip", NO_TARGET, "--dtype", "bfloat16", "--operator", "snake")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_nvidias_compiler(tmp_path, architecture):
    report = in_triton_env(CHECK, "--chip", architecture, upstream=True, TRITON_CACHE_DIR=str(tmp_path))
    assert len(passed(report)) == 15 * 3 + 2


def test_without_triton_the_reason_is_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert installed(torch.device("cuda")) == "triton is not installed"


@pytest.mark.triton
def test_a_triton_that_cannot_drive_the_device_is_not_used(refusals):
    _, wrong, cardless = refusals
    assert wrong == "the installed Triton is not the one for CUDA"
    assert cardless.startswith("triton-ascend cannot start")


def test_the_switches(monkeypatch):
    assert open_target(Options.of(device="cpu", triton=False)).triton == "Triton is switched off"
    monkeypatch.setenv("NPU_TTS_TRITON", "0")
    assert open_target(Options.of(device="cpu")).triton == "Triton is switched off by NPU_TTS_TRITON=0"
    for options, message in (({}, "must be 1 or 0"), ({"int8": "no"}, "int8 must be"), ({"nz": True}, "of Ascend")):
        monkeypatch.setenv("NPU_TTS_TRITON", "1" if options else "never")
        with pytest.raises(InputError, match=message):
            open_target(Options.of(device="cpu", **options))


@pytest.mark.dryrun
def test_the_catalogue_gives_the_savings_that_are_counted(tmp_path):
    rows = json.loads(dry_run(tmp_path, sys.executable, "-m", "tests.ops.savings", cwd=ROOT)[0].stdout)
    counted = {}
    for operator, ours, without in rows:
        counted.setdefault(operator, set()).add(without)
        assert ours == 1
    assert len(counted) == 12
    catalogue = (ROOT / "kernels" / "README.md").read_text()
    for operator, counts in counted.items():
        span = "-".join(map(str, sorted({min(counts), max(counts)})))
        assert re.search(rf"^\| `{operator}` .*\| {span} to 1 \|", catalogue, re.MULTILINE), (operator, span)


@pytest.mark.slow
def test_precision_on_trained_weights(tmp_path):
    """docs/performance.md quotes these runs."""
    if not isinstance(try_to_load_from_cache(TRAINED, "model.safetensors"), str):
        pytest.skip(f"{TRAINED} is not in the Hugging Face cache")
    done, _ = dry_run(tmp_path, sys.executable, ROOT / "kernels" / "precision.py")
    runs = {row["run"]: row for row in map(json.loads, done.stdout.splitlines())}
    assert runs["transformers float32"]["perplexity"] < 40, "the weights are trained ones"
    assert runs["ours float32"]["logit_error"] < 1e-5
    assert "split_qkv: triton" in runs["ours bfloat16"]["forms"]
    assert runs["ours bfloat16"]["kl"] <= runs["transformers bfloat16"]["kl"]
    assert runs["ours bfloat16"]["kl"] < runs["ours bfloat16 int8"]["kl"] < 0.01
