"""Runs the tests marked `device` on the real torch-npu, once for each chip."""

import re
import sys

import pytest

from tests.support import ROOT, dry_run, serving_python

FILES = sorted(path for path in (ROOT / "tests").rglob("test_*.py") if re.search(r"mark\.device\b", path.read_text()))


# The grids of batch sizes, lengths and arrivals are the same code on each chip, so `make test` runs them on one.
ONE_SEED = "not (solo_run or every_prefill) or [1-voxcpm2] or -65] or -256] or -257] or -513]"
CORNERS = "not (staggered_batch or every_prefill or solo_run) or alone[qwen3_tts-3] or it[voxcpm-257]"
OPERATORS = "not (test_equivalence or test_arrivals or test_checks) or replay_equals_eager"  # A3 differs in no more


def device_tests(folder, chip, python, chosen=""):
    command = python, "-m", "pytest", "-xq", "--durations=12", "-m", "device", "-k", chosen, *FILES
    done, report = dry_run(folder, *command, chip=chip, python=python, cwd=ROOT)
    print(done.stdout)
    skipped = ", 1 skipped" * (chip == "310P")  # the update of an operator that it lacks
    assert re.search(rf"^\d\d+ passed{skipped}, \d+ deselected", done.stdout, re.MULTILINE), done.stdout
    assert report["replays"] > 100
    assert report["cpu_fallbacks"] == 0


@pytest.mark.dryrun
@pytest.mark.parametrize("chip", ["910B3", "310P"])
def test_on_torch_npu_2_13(checkpoint, tmp_path, chip):
    device_tests(tmp_path, chip, sys.executable, ONE_SEED if chip == "910B3" else CORNERS)


@pytest.mark.dryrun
@pytest.mark.server
def test_a3_on_torch_npu_2_10(checkpoint, tmp_path):
    device_tests(tmp_path, "A3", serving_python(), OPERATORS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "release"),
    [(chip, release) for chip in ("910B3", "A3", "310P") for release in ("2.10", "2.13")],
)
def test_every_pair_whole(checkpoint, tmp_path, chip, release):
    device_tests(tmp_path, chip, sys.executable if release == "2.13" else serving_python())
