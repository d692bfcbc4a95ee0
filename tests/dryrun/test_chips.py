"""Runs the tests marked `device` on the real torch-npu, once for each chip."""

import re
import sys

import pytest

from tests.support import ROOT, dry_run, serving_python

FILES = sorted(path for path in (ROOT / "tests").rglob("test_*.py") if re.search(r"mark\.device\b", path.read_text()))


# The grids of batch sizes and lengths are the same code on each chip, so `make test` runs them whole on one.
CORNERS = "not (staggered_batch or every_prefill) or -3] or -257]"


def device_tests(folder, chip, python, chosen=""):
    command = python, "-m", "pytest", "-xq", "-m", "device", "-k", chosen, *FILES
    done, report = dry_run(folder, *command, chip=chip, python=python, cwd=ROOT)
    skipped = ", 1 skipped" * (chip == "310P")  # the update of an operator that it lacks
    assert re.search(rf"^\d\d+ passed{skipped}, \d+ deselected", done.stdout, re.MULTILINE), done.stdout
    assert report["replays"] > 100
    assert report["cpu_fallbacks"] == 0


@pytest.mark.dryrun
@pytest.mark.parametrize("chip", ["910B3", "310P"])
def test_on_torch_npu_2_13(checkpoint, tmp_path, chip):
    device_tests(tmp_path, chip, sys.executable, CORNERS * (chip != "910B3"))


@pytest.mark.dryrun
@pytest.mark.server
def test_a3_on_torch_npu_2_10(checkpoint, tmp_path):
    device_tests(tmp_path, "A3", serving_python(), CORNERS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "release"),
    [("A3", "2.13"), ("310P", "2.13"), ("A3", "2.10"), ("910B3", "2.10"), ("310P", "2.10")],
)
def test_the_other_pairs_whole(checkpoint, tmp_path, chip, release):
    device_tests(tmp_path, chip, sys.executable if release == "2.13" else serving_python())
