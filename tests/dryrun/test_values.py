"""Other people's code gives on the stand-in what it gives on the CPU."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.support import dry_run, serving_python

pytestmark = pytest.mark.dryrun

PROGRAMS = Path(__file__).with_name("programs")
CHECKS = {
    name: re.findall(r"^def (\w+)\(d\):", (PROGRAMS / f"{name}.py").read_text(), re.MULTILINE)
    for name in ("values", "models")
}


def failures(folder, program, cases, python=sys.executable, chip="910B3"):
    done, report = dry_run(folder, python, PROGRAMS / f"{program}.py", *cases, chip=chip)
    outcomes = json.loads(done.stdout.splitlines()[-1])
    assert list(outcomes) == cases
    assert report["device_kernels"] > 10 * len(cases)
    assert "unknown_values" not in {finding["kind"] for finding in report["findings"]}
    return {name: outcome for name, outcome in outcomes.items() if outcome}


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    return failures(tmp_path_factory.mktemp("values"), "values", CHECKS["values"])


@pytest.mark.parametrize("case", CHECKS["values"])
def test_on_torch_npu_2_13(failed, case):
    assert case not in failed, failed[case]


@pytest.mark.server
def test_on_torch_npu_2_10_from_a_launcher_that_has_2_13(tmp_path):
    assert not failures(tmp_path, "values", CHECKS["values"], serving_python(), "A3")


@pytest.mark.slow
def test_on_310p(tmp_path):
    cases = [case for case in CHECKS["values"] if case not in ("autocast", "complex_magnitude")]  # it refuses these
    assert not failures(tmp_path, "values", cases, chip="310P")


@pytest.mark.slow
def test_models_from_transformers(tmp_path):
    assert not failures(tmp_path, "models", [case for case in CHECKS["models"] if case != "whisper"])


@pytest.mark.slow
def test_whisper(tmp_path):
    from huggingface_hub import try_to_load_from_cache

    if not try_to_load_from_cache("openai/whisper-tiny", "model.safetensors"):
        pytest.skip("openai/whisper-tiny has not been downloaded")
    assert not failures(tmp_path, "models", ["whisper"])


def test_child_processes_give_right_values_and_are_counted_together(tmp_path):
    _, report = dry_run(tmp_path, sys.executable, PROGRAMS / "children.py")
    worst = report["findings"][0]
    assert (report["cpu_fallbacks"], worst["kind"], worst["line"], worst["count"]) == (5, "cpu_fallback", 13, 5)
    assert sum(finding["count"] for finding in report["findings"] if finding["line"] == 13) == 10, "and an item each"
