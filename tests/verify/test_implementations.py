"""The rounding of a bfloat16 step hides an error of 3% in one operator, so each kernel is also checked alone."""

import functools
import json
import re
import sys
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from npu_tts.ops import Target
from npu_tts.verify.checks import Checks
from npu_tts.verify.paths import Recorded
from npu_tts.verify.work import Work
from tests.support import dry_run, piper_voice

OFF = {}  # by path: which of its calls are 3% off
IDS = ("next_token", "sampling")  # they give no numbers to be off


def faulty(target, operator, implementation, call, runnable=Target.runnable):
    path, admit = f"{operator.name}:{implementation.name}", target.policy.admit

    def planting(operator, implementation, call, kernel):
        def run(*args):
            result = kernel(*args)
            if path in OFF and OFF[path](args):
                tree_leaves(args[operator.writes[0]] if result is None else result)[0].mul_(1.03)
            return result

        return admit(operator, implementation, call, run)

    with mock.patch.object(target.policy, "admit", planting):
        return runnable(target, operator, implementation, call)


@functools.cache
def cases_of(folder, **options):
    with mock.patch.object(Target, "runnable", faulty):
        fast = Recorded(folder, **{"batch_size": 1, "max_length": 256, "chunk_frames": 1} | options)
    checks = Checks(fast, None, Work(fast.synthesizer.frontend, {}, 0), 0.078, 1, 1)
    return {case.name: case for case in checks.cases() if case.check == "form"}


def require_each_found(cases, monkeypatch):
    for path, case in cases.items():
        assert (outcome := case.run()).status == "passed", (path, outcome)
        monkeypatch.setitem(OFF, path, lambda args: True)
        assert path.startswith(IDS) or case.run().status == "failed", path
        del OFF[path]


@pytest.mark.heavy
def test_each_implementation_on_the_cpu_in_bfloat16(checkpoint, monkeypatch):
    cases = cases_of(checkpoint(), device="cpu", dtype="bfloat16")
    assert {"attention:torch", "rms_norm:torch", "split_qkv:torch"} <= set(cases)
    require_each_found(cases, monkeypatch)


@pytest.mark.heavy
def test_an_implementation_that_is_off_at_one_of_the_models_shapes(checkpoint, monkeypatch):
    monkeypatch.setitem(OFF, "rms_norm:torch", lambda args: args[0].shape[1] == 48)
    outcome = cases_of(checkpoint(), device="cpu", dtype="bfloat16")["rms_norm:torch"].run()
    assert outcome.status == "failed"
    assert outcome.measures["tolerances"].where.startswith("at the shape (1, 48, ")


WITH_A_WRONG_SWIGLU = """
import sys, torch
from dataclasses import replace
from npu_tts.cli import main
from npu_tts.dryrun.vendor import OPERATORS
right = OPERATORS["npu::npu_swiglu"]
OPERATORS["npu::npu_swiglu"] = replace(right, formula=lambda call: 1.03 * right.formula(call))
main()
"""


@pytest.mark.dryrun
def test_verify_finds_3_percent_in_swiglu_in_bfloat16_and_blames_nothing_else(checkpoint, tmp_path):
    sizes = "--batch-size=1", "--max-length=256", "--chunk-frames=1", "--frames=1", "--speeches=1", "--max-frames=1"
    command = sys.executable, "-c", WITH_A_WRONG_SWIGLU, "verify", checkpoint(), "-o", tmp_path / "out", *sizes
    done, _ = dry_run(tmp_path, *command, check=False)
    assert done.returncode == 1
    assert re.search(r"^FAILED +form +swiglu:npu_swiglu +tolerances 3\.\d+ is over 1", done.stdout, re.MULTILINE)
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert report["config"]["dtype"] == "bfloat16"
    assert [entry["case"] for entry in report["checks"] if entry["status"] != "passed"] == ["swiglu:npu_swiglu"]


def on_the_device(folders, **options):
    """Called under the dry run."""
    with pytest.MonkeyPatch.context() as monkeypatch, torch.inference_mode():
        for folder in folders:
            require_each_found(cases := cases_of(folder, **options), monkeypatch)
            print(*cases)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chip", "options", "expected"),
    [
        ("910B3", {}, "short_attention:triton flow_step:triton unfold:triton add_layer_norm:npu_add_layer_norm"),
        ("A3", {"triton": False, "nz": True}, "rope:npu_apply_rotary_pos_emb kv_write:npu_scatter_pa_kv_cache"),
        ("310P", {}, "attention:npu_incre_flash_attention weights:NZ"),
    ],
)
def test_each_implementation_of_each_family(checkpoint, tmp_path, chip, options, expected):
    folders = [*map(checkpoint, ("customvoice", "voxcpm2")), piper_voice()]
    program = f"from pathlib import *; from {__name__} import *; on_the_device({folders}, **{options})"
    assert set(expected.split()) <= set(dry_run(tmp_path, sys.executable, "-c", program, chip=chip)[0].stdout.split())
