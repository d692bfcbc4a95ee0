"""Each fault that the dry run can inject ends in the plain path's audio, or in a clear error."""

import json
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.selfcheck.speaker import SETTINGS, SIZES, TEXTS
from tests.support import NPU_TTS, ROOT, assert_same_audio, run

pytestmark = pytest.mark.dryrun
DEADLINE = 15
slow = pytest.mark.slow


def under_dry_run(cache, faults, *command, chip="910B3", **variables):
    """Only the command gets the new cache, so that the stand-in is not built again."""
    variables = {"NPU_TTS_CACHE": cache, "NPU_TTS_SELF_CHECK": 1, "OMP_NUM_THREADS": 1} | variables
    settings = [f"{name}={value}" for name, value in variables.items()]
    options = [f"--fault={fault}" for fault in faults]
    return *NPU_TTS, "dry-run", "--chip", chip, *options, "--", "env", *settings, *command


@pytest.fixture(scope="module")
def starts(checkpoint, tmp_path_factory):
    """Gives the outcome of each start, all in one process on a card with these faults."""

    def outcomes(faults, *options, name="customvoice", cache=None, **variables):
        result = tmp_path_factory.mktemp("starts") / "result.json"
        command = sys.executable, "-m", "tests.selfcheck.speaker", checkpoint(name), result, json.dumps(options or [{}])
        run(*under_dry_run(cache or result.parent, faults, *command, **variables), cwd=ROOT)
        return json.loads(result.read_text())

    return outcomes


@pytest.fixture(scope="module")
def assert_right(on_cpu):
    def check(outcome, name="customvoice"):
        plain = on_cpu(name, fused=False, **SIZES).speak_many(TEXTS, **SETTINGS)
        for got, want in zip(outcome.get("audio") or pytest.fail(outcome["error"]), plain, strict=True):
            assert_same_audio(np.array(got), want.audio)

    return check


def row(outcome, name):
    return re.search(rf"^  {name}  +(.*)", outcome["table"], re.MULTILINE)[1]


OPERATOR_FAULTS = {
    "wrong:npu_swiglu": ("swiglu", r"reference: npu_swiglu .* tolerances from its reference"),
    "exception:npu_add_rms_norm": ("add_rms_norm", r"reference: .* raised \(RuntimeError: dry run: an injected"),
    "hang:npu_rms_norm": ("rms_norm", rf"reference: .* hung for {DEADLINE} s"),
    "crash:triton.conv_input": ("conv_input", r"reference: triton .* crashed \(Segmentation fault\)"),
    "refuse:triton.split_qkv": ("split_qkv", r"in parts: triton .* cannot be captured"),
}


@pytest.fixture(scope="module")
def bad_operators(starts):
    return starts(OPERATOR_FAULTS, {}, {}, {"strict": True}, NPU_TTS_SELF_CHECK_SECONDS=DEADLINE)


@pytest.mark.parametrize("fault", OPERATOR_FAULTS)
def test_a_bad_implementation_gives_way_to_the_next(bad_operators, assert_right, fault):
    first, (operator, reason) = bad_operators[0], OPERATOR_FAULTS[fault]
    assert re.match(reason, row(first, operator))
    assert_right(first)


def test_the_other_paths_stay_on(bad_operators):
    first = bad_operators[0]
    assert (row(first, "frame"), row(first, "next_token")) == ("1 graph", "triton")
    assert row(first, "self-check").startswith("5 faults in ")
    assert first["children"] == len(OPERATOR_FAULTS) + 1


def test_a_second_start_starts_no_child_and_counts_the_same(bad_operators, assert_right):
    first, second, _ = bad_operators
    assert (second["children"], row(second, "self-check")) == (0, "5 faults, from the cache")
    assert second["table"].partition("Triton")[2] == first["table"].partition("Triton")[2]
    assert all(second["counts"][key] == first["counts"][key] for key in ("replays", "graphs", "triton"))
    assert_right(second)


def test_its_time_is_kept_out_of_the_load(bad_operators):
    first, second, _ = bad_operators
    assert first["cold_start"]["self_check"] > DEADLINE > second["cold_start"]["self_check"]
    assert sum(first["cold_start"].values()) <= first["seconds"]


def test_strict_mode_names_each_fallback_and_loads_nothing(bad_operators):
    strict = bad_operators[2]
    assert all(f"\n  {operator}:" in strict["error"] for operator, _ in OPERATOR_FAULTS.values())
    assert "device_kernels" not in strict["counts"]


@pytest.fixture(scope="module")
def crowded(starts, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    (outcome,) = starts(["memory:npu_swiglu", "kill:triton.conv_input", "streams@2"], cache=cache)
    return outcome, json.loads(next(cache.glob("self-check/*/verdicts.json")).read_text())


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("swiglu", "ran out of memory"),
        ("conv_input", "was killed"),
        ("prefill", "eager: needs 2 of the 2 graphs allowed"),
    ],
)
@pytest.mark.slow
def test_a_transient_fault_gives_a_fallback_and_no_verdict(crowded, assert_right, name, reason):
    outcome, stored = crowded
    assert reason in row(outcome, name)
    assert (row(outcome, "frame"), stored["failed"], stored["complete"]) == ("1 graph", {}, False)
    assert_right(outcome)


@pytest.mark.slow
def test_a_refused_capture_leaves_the_operators_on(starts, assert_right):
    (outcome,) = starts(["refuse"])
    assert re.match(r"eager: its capture failed the self-check: it raised .* capturing a sum", row(outcome, "frame"))
    assert (row(outcome, "swiglu"), outcome["children"]) == ("npu_swiglu", 2)
    assert "replays" not in outcome["counts"]
    assert_right(outcome)


def test_a_model_that_does_not_fit_is_a_clear_error(starts):
    checked, unchecked = starts(["memory:zeros"], {}, {"self_check": False})
    assert (checked["children"], unchecked["children"]) == (1, 0)
    assert all(re.search("out of memory.*Lower the batch size", outcome["error"]) for outcome in (checked, unchecked))


@pytest.mark.parametrize("name", ["customvoice", pytest.param("voxcpm2", marks=slow)])
def test_a_wrong_replay_is_caught(starts, assert_right, name):
    (outcome,) = starts(["wrong:replay@100"], name=name)
    assert re.match("eager: .* replayed .* from its eager step", row(outcome, "frame"))
    assert row(outcome, "vocoder snapshot") == "1 graph"
    assert_right(outcome, name)


@slow
@pytest.mark.parametrize(
    ("fault", "used", "children"), [("drop:attention.mask@512", "pse_shift", 2), ("drop:attention@512", "reference", 3)]
)
def test_attention_that_drops_keys_past_512_gives_way(starts, fault, used, children):
    short, long = starts([fault], {"dtype": None, "max_length": 512}, {"dtype": None, "max_length": 768})
    assert row(short, "self-check").startswith("passed in")
    assert re.match(rf"{used}: npu_fused_infer_attention_score failed .* over 768 keys", row(long, "attention"))
    assert (long["children"], row(long, "frame")) == (children, "3 graphs")
    assert used != "pse_shift" or long["audio"] == short["audio"]


@slow
@pytest.mark.parametrize("kind", ["wrong", "exception"])
def test_an_implementation_that_fails_only_in_a_larger_batch(starts, assert_right, kind):
    (outcome,) = starts([f"{kind}:npu_add_rms_norm@3"], {"batch_size": 3})
    assert "at the shape (3, " in row(outcome, "add_rms_norm")
    assert_right(outcome)


@slow
@pytest.mark.parametrize("fault", ["wrong:npu_swiglu", "wrong:replay@100"])
def test_without_the_check_the_fault_is_heard(starts, assert_right, fault):
    (outcome,) = starts([fault], NPU_TTS_SELF_CHECK=0)
    assert row(outcome, "self-check") == "switched off by NPU_TTS_SELF_CHECK=0"
    with pytest.raises(AssertionError):
        assert_right(outcome)


@slow
def test_a_device_that_hangs_on_plain_pytorch_is_an_error_within_the_deadline(starts):
    (outcome,) = starts(["hang:zeros"], NPU_TTS_SELF_CHECK_SECONDS=DEADLINE)
    assert f"Even on plain PyTorch, the device hung for {DEADLINE} s" in outcome["error"]
    assert outcome["children"] == 2
    assert outcome["seconds"] < 2 * (DEADLINE + 60)  # each child first imports torch


@slow
@pytest.mark.parametrize(
    ("chip", "name", "options"),
    [
        ("910B3", "customvoice-1b7", {"nz": True, "int8": True, "stage_graphs": True}),
        ("A3", "voxcpm-1.5", {"triton": False}),
        ("310P", "customvoice", {}),
    ],
)
def test_a_sound_card_passes_in_its_own_dtype(starts, chip, name, options):
    (outcome,) = starts([], {"dtype": None, "batch_size": 2, "chunk_frames": 2, **options}, name=name, chip=chip)
    assert row(outcome, "self-check").startswith("passed in")


@slow
def test_two_first_starts_at_once_check_once(starts, assert_right, tmp_path):
    with ThreadPoolExecutor() as threads:
        both = [outcome for (outcome,) in threads.map(lambda _: starts([], cache=tmp_path), range(2))]
    assert sorted(outcome["children"] for outcome in both) == [0, 1]
    for outcome in both:
        assert_right(outcome)


@slow
def test_the_flags_of_speak(checkpoint, tmp_path):
    speak = *NPU_TTS, "speak", checkpoint(), "Hi", "-o", tmp_path / "a.wav", "--max-length=256", "--max-frames=2"
    command = under_dry_run(tmp_path, ["wrong:npu_swiglu"], *speak, "--strict", "--eager")
    refused = run(*command, check=False)
    assert (refused.returncode, (tmp_path / "a.wav").exists()) == (1, False)
    assert "Error: Strict mode" in refused.stderr and "Traceback" not in refused.stderr
    assert "reference: npu_swiglu is switched off" in run(*command, "--off", "swiglu").stderr


@slow
def test_a_hung_child_does_not_outlive_a_killed_parent(checkpoint, tmp_path):
    script = """
import os, sys, threading, time, pathlib, npu_tts
def die():
    while not (pids := pathlib.Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()):
        time.sleep(1)
    time.sleep(30)
    print(pids[0], flush=True)
    os.kill(os.getpid(), 9)
load = npu_tts.load
threading.Thread(target=die).start()
load(sys.argv[1])
"""
    command = under_dry_run(tmp_path, ["hang:npu_rms_norm"], sys.executable, "-c", script, checkpoint())
    status = Path("/proc", run(*command, check=False, fork=False).stdout.strip(), "stat")
    time.sleep(2)
    assert status.parent.name.isdecimal() and (not status.exists() or status.read_text().split()[2] == "Z")


@slow
def test_the_stand_in_survives_a_damaged_and_an_unusable_cache(tmp_path):
    def works(cache):
        script = "import torch; assert torch.ones(2, device='npu').sum().item() == 2"
        run(*NPU_TTS, "dry-run", sys.executable, "-c", script, env=os.environ | {"NPU_TTS_CACHE": str(cache)})

    works(tmp_path)
    library = next(tmp_path.glob("*/libascendcl.so"))
    library.write_text("damaged")
    works(tmp_path)
    works(library / "not a folder")


@pytest.mark.parametrize("fault", ["smoke", "wrong", "streams:replay", "hang@many", "drop:npu_swiglu"])
def test_a_fault_that_cannot_be_is_refused(fault):
    done = run(*NPU_TTS, "dry-run", "--fault", fault, "true", check=False)
    assert done.returncode == 2 and "fault" in done.stderr
