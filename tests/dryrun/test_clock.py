"""The dry run's estimated times."""

import json
import linecache
import os
import sys
from pathlib import Path

import pytest

from npu_tts.costmodel import constants
from npu_tts.dryrun.counters import NO_VALUES_VARIABLE
from tests.support import dry_run

pytestmark = pytest.mark.dryrun
PROGRAMS = Path(__file__).with_name("programs")


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    done, report = dry_run(tmp_path_factory.mktemp("timed"), sys.executable, PROGRAMS / "timed.py")
    return json.loads(done.stdout), report, done.stderr


def by_name(rows):
    return {row["name"]: row for row in rows}


def source(place):
    return linecache.getline(place["file"], place["line"])


def test_a_matmul_takes_what_the_table_says_and_less_from_the_l2_cache(timed):
    fixed, _, per_mb, per_gflop, _ = constants.CLASSES["matmul"].costs
    megabytes, gigaflops = 2 * (1024 + 2048 * 1024 + 2048) / 1e6, 2 * 16 * 1024 * 2048 / 1e9
    first, again = timed[0]["matmul"], timed[0]["matmul again"]
    assert first["mid"] == pytest.approx(fixed + per_mb * megabytes + per_gflop * gigaflops, abs=0.01)
    assert again["mid"] < first["mid"] - 2
    assert again["high"] == first["high"], "the slow end trusts no cache"


def test_hidden_kernels_take_time_and_are_not_counted(timed):
    assert timed[0]["convolution"]["kernels"] == 1
    assert timed[0]["convolution"]["mid"] > 25, "its own kernel takes under 2 us"


def test_the_ai_cpu_is_slower(timed):
    assert timed[0]["AI CPU"]["mid"] > 3 * timed[0]["AI Core"]["mid"]


def test_events_read_the_clock(timed):
    assert 1000 * timed[0]["event_ms"] == pytest.approx(timed[0]["between events"]["mid"], abs=0.01)


def test_a_replay_pays_its_steps_modules_and_lines(timed):
    found, report, _ = timed
    steps, modules = by_name(report["steps"]), by_name(report["modules"])
    assert steps["replay"]["device_time_us"]["mid"] == pytest.approx(3 * found["replay"]["mid"], rel=0.1)
    whole, small, large = (modules[f"Pair{name}"]["device_time_us"]["mid"] for name in ("", ".small", ".large"))
    assert whole == pytest.approx(small + large) == steps["inside"]["device_time_us"]["mid"]
    assert large > 4 * constants.CLASSES["matmul"].costs[0], "one warm-up and three replays"
    assert modules["Pair"]["own_device_time_us"]["mid"] == 0
    (line,) = [line for line in report["lines"] if "the costliest line" in source(line)]
    assert line["device_time_us"]["mid"] == large


def test_the_report_says_who_is_the_limit(timed):
    _, report, shown = timed
    steps = by_name(report["steps"])
    assert (steps["tiny kernels"]["limit"], steps["large kernel"]["limit"]) == ("host", "device")
    assert 0 < report["device_time_us"]["low"] < report["device_time_us"]["mid"] < report["device_time_us"]["high"]
    assert "Estimated time: " in shown


def test_findings(timed):
    warnings = [each for each in timed[1]["findings"] if each["severity"] == "warning"]
    assert [each["kind"] for each in warnings] == ["not_for_graphs", "ai_cpu"], "our own wait in a loop is none"
    assert "a size from data" in source(warnings[0])
    assert warnings[0]["time_us"]["mid"] > 30 * constants.EAGER_LAUNCH.mid, "a graph would save the module's launches"


VITS = """
import torch
from transformers import VitsConfig, VitsModel
sizes = dict(hidden_size=16, ffn_dim=16, flow_size=8, upsample_initial_channel=16, num_hidden_layers=1)
few = dict(prior_encoder_num_flows=1, duration_predictor_num_flows=2, resblock_kernel_sizes=[3])
model = VitsModel(VitsConfig(**sizes, **few, upsample_rates=[2], upsample_kernel_sizes=[4])).eval().npu()
with torch.no_grad():
    model(torch.arange(1, 8, device="npu")[None])
"""


def test_the_length_that_vits_predicts_is_a_main_finding(tmp_path):
    _, report = dry_run(tmp_path, sys.executable, "-c", VITS)
    warnings = [each for each in report["findings"] if each["severity"] == "warning"]
    main = [source(each["via"]) for each in warnings if each["time_us"]["mid"] > report["host_time_us"]["mid"] / 10]
    assert any("torch.arange(predicted_lengths.max()" in line for line in main)
    assert warnings[0]["kind"] == "not_for_graphs"


def test_the_reference_dit_against_its_published_time(tmp_path):
    """It takes 4.911 ms as a graph on a 910B3, and 18.83 ms eagerly. Neither figure is in the fit."""
    variables = os.environ | {NO_VALUES_VARIABLE: "1"}
    found = json.loads(dry_run(tmp_path, sys.executable, PROGRAMS / "voxcpm_dit.py", env=variables)[0].stdout)
    print(found)
    assert found["replay_us"]["mid"] == pytest.approx(4911, rel=0.3)
    assert found["replay_us"]["low"] < 4911 < found["replay_us"]["high"]
    assert constants.EAGER_LAUNCH.low < 18830 / found["eager_launches"] < constants.EAGER_LAUNCH.high
