"""Exact launch counts on the real torch-npu: 910B3, bf16, real depth, vocoder included."""

import functools
import json
import os
import sys

import pytest

from tests.budget import KERNELS, UNDER_TRAFFIC, WITHOUT_TRITON, assert_within_budget, exact
from tests.support import ROOT, dry_run

pytestmark = pytest.mark.dryrun

# Each group is one dry run, and each of its entries is one load: by the model, and whether it uses Triton.
QUICK = {
    ("customvoice", True): {"batches": [8], "clips": [False]},  # the tests of the server count a batch of 1
    ("base", True): {"clips": [True, True]},
    ("voxcpm2", True): {"batches": [1], "clips": [False, True, True]},
    ("voxcpm-0.5b", False): {"batches": [1]},
    ("spark-tts", True): {"batches": [1], "voice": "248", "max_length": 512},
}
SLOW = {
    "with Triton": {(name, True): {"batches": [1, 8]} for name in KERNELS}
    | {("customvoice", True): {"batches": [1]}, ("voxcpm2", True): {"batches": [8]}},
    "without": {(name, False): {"batches": [1]} for name in KERNELS if (name, False) not in QUICK},
}
GROUPS = {"quick": QUICK, **SLOW}


@pytest.fixture(scope="module")
def counted(checkpoint, clip, tmp_path_factory):
    @functools.cache
    def run(group):
        jobs = [
            {"folder": str(checkpoint(name, "deep", 240 if name == "spark-tts" else 180)), "triton": triton, **job}
            for (name, triton), job in GROUPS[group].items()
        ]
        command = sys.executable, "-m", "tests.models.launches", clip, json.dumps(jobs)
        done, report = dry_run(tmp_path_factory.mktemp("launches"), *command, cwd=ROOT)
        assert {finding["kind"] for finding in report["findings"]} == {"blocking_call"}
        assert report["cpu_fallbacks"] == 0
        return dict(zip(GROUPS[group], json.loads(done.stdout.splitlines()[-1]), strict=True))

    return run


@pytest.mark.parametrize(
    ("group", "name", "triton", "batch"),
    [
        pytest.param(group, name, triton, batch, marks=[pytest.mark.slow] * (group in SLOW))
        for group, jobs in GROUPS.items()
        for (name, triton), job in jobs.items()
        for batch in job.get("batches", ())
        if name in KERNELS
    ],
)
def test_a_frame(counted, group, name, triton, batch):
    counts = counted(group)[name, triton]
    cost = counts["frame"][str(batch)]
    assert counts["frame seconds"] == pytest.approx(0.16 if name in ("voxcpm-1.5", "voxcpm2") else 0.08)
    if triton:
        assert_within_budget(cost, name)
    assert cost == exact(name, batch) | ({} if triton else {"device_kernels": WITHOUT_TRITON[name]})


def test_a_frame_of_streams_that_come_and_go(checkpoint, tmp_path):
    """The scheduler reads the dry run's estimate of the device's time, so these counts are exact too."""
    command = sys.executable, "-m", "tests.models.traffic", checkpoint(), 64, 256
    done, _ = dry_run(tmp_path, *command, cwd=ROOT, env=os.environ | {"NPU_TTS_DRY_RUN_NO_VALUES": "1"})
    costs = json.loads(done.stdout.splitlines()[-1])
    assert all(cost[key] <= most for cost in costs for key, most in UNDER_TRAFFIC.items())
    assert costs == [{"host_launches": 4.21, "syncs": 0.27}, {"host_launches": 4.81, "syncs": 0.27}]


def test_a_frame_of_spark_tts(counted):
    """101 steps come before its first audio, and chunks are rounded up. So the 100 frames take 103 steps."""
    counts = counted("quick")["spark-tts", True]
    assert counts["frame seconds"] == 0.02
    assert counts["frame"]["1"] == {"host_launches": 2.54, "syncs": 0.12, "device_kernels": 269.69, "cpu_fallbacks": 0}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("customvoice", [[11, 4, 1, 1195]]),
        ("base", [[26, 9, 1, 1744], [11, 4, 1, 1195]]),
        ("voxcpm2", [[11, 4, 1, 1514], [25, 9, 1, 1801], [13, 5, 1, 1592]]),
    ],
)
def test_launches_to_first_audio(counted, name, expected):
    """A clip is given twice. The vocoder decodes it as context only the first time."""
    assert counted("quick")[name, True]["first audio"] == expected
