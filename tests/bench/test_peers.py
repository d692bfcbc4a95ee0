"""`python -m benchmarks`: that it is fair, and that it says what it measured."""

import json
import os
import sys
import time
from contextlib import closing

import pytest
import torch

from benchmarks import comparison, contenders, tables
from benchmarks.__main__ import main
from benchmarks.parts import PARTS
from benchmarks.process import ContenderProcess, Environment
from npu_tts.errors import InputError, NpuTtsError
from tests.budget import exact
from tests.support import ROOT, SERVING_ENV, dry_run, python_path, run, warm_caches

BENCHMARKS = (sys.executable, "-m", "benchmarks")
FASTER = ROOT / ".venv-faster"
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="of a machine with no GPU")


class FakeContender:
    """A request takes five seconds, plus a time per frame. `paces` has that time for the warm-up and each round."""

    model = "qwen"

    def __init__(self, name, paces, turns, share=1.0):
        self.name, self._turns, self._share = name, turns, share
        self._paces = iter([pace for pace in paces for _ in range(2)][1:])
        self.closed, self.spent = False, 0

    def reply(self, deadline):
        return {"versions": {"torch": "2"}, "gpu": None}

    def run(self, frames, deadline):
        if (pace := next(self._paces)) is None:
            raise NpuTtsError("Broken")
        self._turns.append(self.name)
        self.spent += (seconds := 5 + pace * frames)
        return {"samples": frames, "seconds": seconds, "cpu_seconds": seconds * self._share}

    def ask(self, task, frames, deadline):
        return {"aten::once": (9, 1), "aten::mm": (0.004 * frames, 7 * frames)}

    def close(self):
        self.closed = True


def compare(ours, makers, deadline=float("inf"), share=1.0, monkeypatch=None):
    turns = []
    processes = [FakeContender("makers", makers, turns, share), FakeContender("ours", ours, turns, share)]
    if monkeypatch:
        monkeypatch.setattr(
            comparison, "time", type("Clock", (), {"monotonic": lambda: sum(e.spent for e in processes)})
        )
    both = comparison.Comparison(PARTS["cpu"], processes, deadline)
    both.run(len(ours) - 1)
    records = {process.name: record for process, record in both.records.items()}
    result = {"host": {"processor": "Some CPU", "cores": 2}, "threads": 1, "parts": {"cpu": {"qwen": records}}}
    return tables.render(result), turns[2::2]


def test_they_take_turns_and_neither_a_cold_run_nor_one_bad_round_moves_the_figure():
    shown, turns = compare([9, 0.010, 0.5, 0.008], [9, 0.030, 0.031, 0.029])
    assert turns == ["makers", "ours", "ours", "makers", "makers", "ours"]
    assert "| npu-tts | 10.0 (8.00 to 500) |" in shown
    assert "| Against the reference | **3.00x** |\n| Target | 2.5x: met |" in shown
    assert "profile" not in shown and "busy" not in shown


def test_a_miss_comes_with_its_profile_and_a_busy_machine_is_named():
    shown, _ = compare([1, 0.02], [1, 0.049], share=0.5)
    assert "2.5x: **missed**" in shown
    assert "a frame: `aten::mm` 4.00 (7), `aten::once` 0.00 (0)." in shown
    assert "got 50% of a core" in shown and "takes 2.45 times as long" in shown


def test_a_failure_or_a_negative_difference_gives_no_ratio():
    shown, turns = compare([1, 0.01, 0.01, 0.01], [1, 0.1, None])
    assert turns == ["makers", "ours", "ours", "ours"]
    assert "| Reference implementation | failed |" in shown and "not measured" in shown
    assert "not measured" in compare([1, -0.01], [1, -0.1])[0]


def test_no_round_is_begun_that_would_end_too_late(monkeypatch):
    """The warm-up takes 10 s, and each round 20."""
    shown, _ = compare([0] * 9, [0] * 9, deadline=65, monkeypatch=monkeypatch)
    assert "of 2 rounds" in shown


@pytest.mark.heavy
def test_a_short_speech_a_slow_one_and_a_crash_are_refused(checkpoint, tmp_path):
    env, soon = Environment(tmp_path, SERVING_ENV, FASTER), time.monotonic() + 300
    with closing(ContenderProcess("ours", "voxcpm-0.5b", PARTS["cpu"], checkpoint("voxcpm-0.5b"), env)) as process:
        process.reply(soon)
        assert process.run(8, soon)["samples"] == 8 * 1280
        with pytest.raises(NpuTtsError, match=r"made 2\d frames where 40"):
            process.run(40, soon)
        with pytest.raises(NpuTtsError, match="out of time"):
            process.run(20, time.monotonic())
    with (
        closing(ContenderProcess("ours", "qwen", PARTS["cpu"], tmp_path / "absent", env)) as process,
        pytest.raises(NpuTtsError, match=r"(?s)process ended.*absent"),
    ):
        process.reply(soon)


def compared(tmp_path, *flags):
    env = os.environ | warm_caches()
    shown = run(*BENCHMARKS, "--rounds", "1", "-o", tmp_path / "a.json", *flags, cwd=ROOT, env=env).stdout
    result = json.loads((tmp_path / "a.json").read_text())
    assert result["version"] == 1
    return shown, result["parts"]


def counts(record):
    return [record["rounds"][0]["per_frame"][key] for key in ("host_launches", "device_kernels")]


def ours(name):
    """With the benchmark's text, both runs of Qwen3-TTS end in their second KV page."""
    return [exact(name, new_pages=name != "customvoice")[key] for key in ("host_launches", "device_kernels")]


@pytest.mark.dryrun
@pytest.mark.slow
def test_with_values_off_the_launches_are_still_those_of_the_dry_run(tmp_path):
    shown, parts = compared(tmp_path, "--part", "host", "--model", "voxcpm-0.5b")
    assert counts(parts["host"]["voxcpm-0.5b"]["ours"]) == ours("voxcpm-0.5b")
    assert counts(parts["host"]["voxcpm-0.5b"]["makers"]) == [3895, 3892]
    assert "| Reference implementation: device kernels | 3,892 (" in shown


@pytest.mark.slow
@pytest.mark.server
@pytest.mark.parametrize(
    ("model", "name", "makers", "stock"),
    [("qwen", "customvoice", [7050, 7017], [517, 2210]), ("voxcpm2", "voxcpm2", [7575, 7572], [6547, 6536])],
)
def test_every_part_that_needs_no_gpu(tmp_path, monkeypatch, model, name, makers, stock):
    monkeypatch.delenv("NPU_TTS_SELF_CHECK")
    shown, parts = compared(tmp_path, "--part", "host", "--part", "cpu", "--model", model)
    host = parts["host"][model]
    assert counts(host["ours"]) == counts(host["ours_served"]) == ours(name)
    assert [[round(count) for count in counts(host[peer])] for peer in ("makers", "stock")] == [makers, stock]
    assert any(name.startswith(("aten::", "mkldnn::")) for name, _, _ in parts["cpu"][model]["ours"]["profile"])
    assert "| CPU, ms a frame |" in shown


WITH_VALUES = """
import json, sys
from pathlib import Path
from benchmarks import contenders, worker
speak = contenders.reference(Path(sys.argv[1]), "npu", "bfloat16")
print(json.dumps([worker._timed(speak, frames) for frames in (2, 2, 5)][1:]))
"""


@pytest.mark.slow
@pytest.mark.dryrun
@pytest.mark.parametrize(("model", "name"), [("qwen", "customvoice"), ("voxcpm2", "voxcpm2")])
def test_the_reference_takes_the_same_path_with_values_off(checkpoint, tmp_path, model, name):
    folder, soon = checkpoint(name, frames=0, codebooks=16), time.monotonic() + 900
    on = json.loads(dry_run(tmp_path, sys.executable, "-c", WITH_VALUES, folder, cwd=ROOT)[0].stdout.splitlines()[-1])
    with closing(
        ContenderProcess("makers", model, PARTS["host"], folder, Environment(tmp_path, SERVING_ENV, FASTER))
    ) as process:
        process.reply(soon)
        off = [process.run(frames, soon) for frames in (2, 2, 5)][1:]
    for key in ("host_launches", "device_kernels"):
        assert off[1][key] - off[0][key] == on[1][key] - on[0][key] > 1000


@no_gpu
def test_the_gpu_part_is_refused_with_no_gpu():
    with pytest.raises(InputError, match="needs a CUDA GPU"):
        main(["--part", "gpu"], standalone_mode=False)


@no_gpu
@pytest.mark.heavy
def test_the_compiled_path_is_never_timed_uncompiled(checkpoint, monkeypatch):
    from voxcpm.model import voxcpm, voxcpm2

    for module in (voxcpm, voxcpm2):  # the contender replaces these for good
        for name in ("pick_runtime_dtype", "resolve_runtime_device"):
            monkeypatch.setattr(module, name, getattr(module, name))
    with pytest.raises(RuntimeError, match="did not compile"):
        contenders.reference_compiled(checkpoint("voxcpm-0.5b"), "cpu", "float32")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("contender", "name", "frame"),
    [("faster", "customvoice", 1920), ("makers_compiled", "voxcpm-1.5", 7056), ("makers_compiled", "voxcpm2", 7680)],
)
def test_the_gpu_peers_take_our_calls_and_checkpoints(checkpoint, contender, name, frame):
    if contender == "faster" and not FASTER.is_dir():
        pytest.skip("benchmarks/faster-qwen3-tts.txt is not installed in .venv-faster")
    paths = python_path(ROOT, *[FASTER] * (contender == "faster"))
    command = sys.executable, "-m", "tests.bench.without_a_gpu", contender, checkpoint(name, frames=0, codebooks=16)
    assert json.loads(run(*command, env=os.environ | {"PYTHONPATH": paths}).stdout.splitlines()[-1]) == [
        3 * frame,
        7 * frame,
    ]
