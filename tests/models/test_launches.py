"""Exact launch counts on the real torch-npu: 910B3, bf16, real depth, vocoder included."""

import json
import sys

import pytest
import soundfile

from tests.budget import FRAMES, KERNELS, WITHOUT_TRITON, assert_within_budget, exact, per_frame
from tests.support import NPU_TTS, dry_run

pytestmark = pytest.mark.dryrun

QUICK = {("customvoice", 8), ("voxcpm2", 1)}  # the tests of the server count two more
FIRST_AUDIO = """
import json, sys, npu_tts
from npu_tts.dryrun import counting
model, counts = npu_tts.load(sys.argv[1], batch_size=1, max_length=256), []
for clip in [None] if len(sys.argv) == 2 else [sys.argv[2]] * 2:
    with counting() as added:
        chunks = model.stream("Hello there", ref_audio=clip, ref_text=clip and "Words")
        next(chunks)
    chunks.close()
    counts.append([added[key] for key in ("host_launches", "replays", "syncs", "device_kernels")])
    assert not added["graphs"]
print(json.dumps(counts))
"""


def frame_cost(checkpoint, tmp_path, name, batch, *options):
    (tmp_path / "lines.txt").write_text("".join(f"This is line {number}.\n" for number in range(batch)))
    reports, seconds = [], 0.16 if name in ("voxcpm-1.5", "voxcpm2") else 0.08
    for frames in FRAMES:
        out = tmp_path / str(frames)
        source = ("Hello", "-o", out / "1.wav") if batch == 1 else ("--input-file", tmp_path / "lines.txt", "-o", out)
        flags = "--seed", 1, "--max-frames", frames, "--max-length", 256, *options
        done, report = dry_run(tmp_path, *NPU_TTS, "speak", checkpoint(name, "deep", frames=180), *source, *flags)
        assert "(910B), bfloat16" in done.stderr
        assert [soundfile.info(path).duration for path in out.iterdir()] == pytest.approx([frames * seconds] * batch)
        assert {finding["kind"] for finding in report["findings"]} == {"blocking_call"}
        reports.append(report)
    return per_frame(*reports)


@pytest.mark.parametrize(
    ("name", "batch"),
    [pytest.param(name, n, marks=[pytest.mark.slow] * ((name, n) not in QUICK)) for name in KERNELS for n in (1, 8)],
)
def test_a_frame_of_speak(checkpoint, tmp_path, name, batch):
    cost = frame_cost(checkpoint, tmp_path, name, batch)
    assert_within_budget(cost, name)
    assert cost == exact(name, batch)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "voxcpm-0.5b")) for name in KERNELS]
)
def test_a_frame_on_the_vendors_operators_alone(checkpoint, tmp_path, name):
    cost = frame_cost(checkpoint, tmp_path, name, 1, "--no-triton")
    assert cost == exact(name) | {"device_kernels": WITHOUT_TRITON[name]}


@pytest.mark.parametrize(
    ("name", "cloning", "expected"),
    [
        ("customvoice", False, [[12, 4, 1, 1485]]),
        ("base", True, [[27, 9, 1, 2283], [12, 4, 1, 1485]]),
        ("voxcpm2", False, [[12, 4, 1, 1942]]),
        ("voxcpm2", True, [[26, 9, 1, 2495], [14, 5, 1, 2044]]),
    ],
)
def test_launches_to_first_audio(checkpoint, clip, tmp_path, name, cloning, expected):
    """A clip is given twice. It primes the vocoder only once."""
    command = sys.executable, "-c", FIRST_AUDIO, checkpoint(name, "deep", frames=180), *[clip] * cloning
    assert json.loads(dry_run(tmp_path, *command)[0].stdout.splitlines()[-1]) == expected
