"""Runs the tests marked `device` on the real torch-npu, once for each chip."""

import re
import sys

import pytest

from tests.support import ROOT, dry_run, serving_python

FILES = sorted(path for path in (ROOT / "tests").rglob("test_*.py") if re.search(r"mark\.device\b", path.read_text()))


# `make test` runs every one of these tests on the CPU. Under the dry run it leaves out those that take many seconds
# and use the same device code as a shorter one.
_LONG = "test_equivalence or test_arrivals or test_pages or test_checks or test_fused_steps or test_stage_graphs"
_OPERATORS = f"not ({_LONG})"
_LAYOUTS = "int8_costs_no_launch or nz_weights_are_captured"
_ENGINE = "test_stage_graphs or whole[qwen3_tts] or alone[qwen3_tts-9] or it[voxcpm-257] or (nan_fails and prompt])"
_ENGINE += " or shares_no_page"

# What `make test` runs on each pair of a chip and a torch-npu. The slow tests run all the rest.
USUAL = {
    ("910B3", "2.13"): f"{_OPERATORS} or {_ENGINE} or references[False] or references[voxcpm2-True]",
    ("310P", "2.13"): f"{_OPERATORS} or references[False] or references[voxcpm2-False] or (or_eager and qwen3_tts)",
    ("A3", "2.10"): f"({_OPERATORS} and not ({_LAYOUTS})) or (fused_replay_equals and qwen3_tts)",
}


def device_tests(folder, chip, release, chosen):
    """Returns the numbers of tests that passed and that were skipped, and the report."""
    python = sys.executable if release == "2.13" else serving_python()
    command = python, "-m", "pytest", "-q", "--durations=12", "-m", "device", "-k", chosen, *FILES
    done, report = dry_run(folder, *command, chip=chip, python=python, cwd=ROOT)
    print(done.stdout)
    outcome = re.search(r"^(\d+) passed(?:, (\d+) skipped)?, \d+ deselected", done.stdout, re.MULTILINE)
    assert outcome, done.stdout
    assert report["cpu_fallbacks"] == 0
    return int(outcome[1]), int(outcome[2] or 0), report


def assert_the_operators_pass(folder, chip, release, chosen=""):
    passed, skipped, report = device_tests(folder, chip, release, chosen)
    assert passed >= 10
    assert skipped == (5 if chip == "310P" else 2), "each chip skips only the tests of the other kind's attention"
    assert report["replays"] > 100


@pytest.mark.dryrun
@pytest.mark.parametrize("chip", ["910B3", "310P"])
def test_on_torch_npu_2_13(tmp_path, chip):
    assert_the_operators_pass(tmp_path, chip, "2.13", USUAL[chip, "2.13"])


@pytest.mark.dryrun
@pytest.mark.server
def test_a3_on_torch_npu_2_10(tmp_path):
    assert_the_operators_pass(tmp_path, "A3", "2.10", USUAL["A3", "2.10"])


@pytest.mark.slow
@pytest.mark.dryrun
@pytest.mark.server
@pytest.mark.parametrize("release", ["2.10", "2.13"])
@pytest.mark.parametrize("chip", ["910B3", "A3", "310P"])
def test_all_the_rest(tmp_path, chip, release):
    if (chip, release) in USUAL:
        _, skipped, report = device_tests(tmp_path, chip, release, f"not ({USUAL[chip, release]})")
        assert report["replays"] and not skipped
    else:
        assert_the_operators_pass(tmp_path, chip, release)
