"""Exact launch counts on the real torch-npu: 910B3, bf16, real depth, vocoder included."""

import json
import sys

import pytest

from tests.budget import FRAMES, assert_within_budget, per_frame
from tests.support import NPU_TTS, dry_run, read_wav

pytestmark = pytest.mark.dryrun

FIRST_AUDIO = """
import json, sys, npu_tts
from npu_tts.dryrun import counting
model, counts = npu_tts.load(sys.argv[1], batch_size=1, max_length=256), []
for clip in [None] if len(sys.argv) == 2 else [sys.argv[2]] * 2:
    with counting() as added:
        chunks = model.stream("Hello there", ref_audio=clip, ref_text=clip and "Words")
        assert len(next(chunks)) == 1920
    chunks.close()
    counts.append([added[key] for key in ("host_launches", "replays", "device_kernels", "syncs", "graphs")])
print(json.dumps(counts))
"""


@pytest.mark.parametrize(
    ("batch", "name"),
    [(1, "customvoice"), (8, "customvoice"), pytest.param(1, "customvoice-1b7", marks=pytest.mark.slow)],
)
def test_a_frame_of_speak(checkpoint, tmp_path, batch, name):
    (tmp_path / "lines.txt").write_text("".join(f"This is line {number}.\n" for number in range(batch)))
    reports = []
    for frames in FRAMES:
        out = tmp_path / str(frames)
        source = ("Hello", "-o", out / "1.wav") if batch == 1 else ("--input-file", tmp_path / "lines.txt", "-o", out)
        command = *NPU_TTS, "speak", checkpoint(name, "deep", frames=0), *source, "--seed", 1, "--max-frames", frames
        done, report = dry_run(tmp_path, *command)
        assert "(910B), bfloat16" in done.stderr
        assert [len(read_wav(path)) for path in out.iterdir()] == [frames * 1920] * batch
        assert {finding["kind"] for finding in report["findings"]} == {"blocking_call"}
        reports.append(report)
    cost = per_frame(*reports)
    cost["device_kernels"] -= name.endswith("1b7")  # its one projection into the predictor
    assert_within_budget(cost, batch)


def first_audio(folder, *args):
    return json.loads(dry_run(folder, sys.executable, "-c", FIRST_AUDIO, *args)[0].stdout.splitlines()[-1])


def test_launches_to_first_audio(checkpoint, tmp_path):
    assert first_audio(tmp_path, checkpoint("customvoice", "deep", frames=0)) == [[12, 4, 2160, 1, 0]]


def test_a_clip_primes_the_codec_only_once(checkpoint, clip, tmp_path):
    assert first_audio(tmp_path, checkpoint("base", "deep", frames=0), clip) == [
        [24, 9, 3262, 1, 0],
        [12, 4, 2160, 1, 0],
    ]
