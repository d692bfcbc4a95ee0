"""Runs the tests marked `device` on the real torch-npu, once for each chip."""

import re
import sys

import pytest

from tests.support import ROOT, dry_run, serving_python

FILES = sorted(path for path in (ROOT / "tests").rglob("test_*.py") if re.search(r"mark\.device\b", path.read_text()))


def device_tests(folder, chip, python):
    done, report = dry_run(
        folder, python, "-m", "pytest", "-xq", "-m", "device", *FILES, chip=chip, python=python, cwd=ROOT
    )
    skipped = ", 1 skipped" * (chip == "310P")  # the update of an operator that it lacks
    assert re.search(rf"^\d\d+ passed{skipped}, \d+ deselected", done.stdout, re.MULTILINE), done.stdout
    assert report["replays"] > 100
    assert report["cpu_fallbacks"] == 0


@pytest.mark.dryrun
@pytest.mark.parametrize("chip", ["910B3", "310P"])
def test_on_torch_npu_2_13(checkpoint, tmp_path, chip):
    device_tests(tmp_path, chip, sys.executable)


@pytest.mark.dryrun
@pytest.mark.server
def test_a3_on_torch_npu_2_10(checkpoint, tmp_path):
    device_tests(tmp_path, "A3", serving_python())


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "release"), [("A3", "2.13"), ("910B3", "2.10"), ("310P", "2.10")])
def test_the_other_pairs(checkpoint, tmp_path, chip, release):
    device_tests(tmp_path, chip, sys.executable if release == "2.13" else serving_python())
