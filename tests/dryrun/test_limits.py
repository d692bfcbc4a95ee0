"""CANN's limits on ordinary operators, the faults that people reported from cards, and the Ascend 950."""

import json
import sys
from pathlib import Path

import pytest

from tests.support import NPU_TTS, assert_same_audio, dry_run, read_wav, shared_data

pytestmark = pytest.mark.dryrun

LIMITS = Path(__file__).with_name("programs") / "limits.py"
SMALL = "--max-length", 256, "--chunk-frames", 2


def errors(report):
    return [finding for finding in report["findings"] if finding["severity"] == "error"]


@pytest.mark.parametrize("chip", ["910B3", "310P", "950"])
def test_a_call_is_refused_at_its_line_on_the_chips_that_lack_it_and_on_no_other(tmp_path, chip):
    lines = enumerate(LIMITS.read_text().splitlines(), 1)
    expected = {number for number, line in lines if chip in line.partition("  # ")[2].split()}
    done, report = dry_run(tmp_path, sys.executable, LIMITS, chip=chip)
    refused = json.loads(done.stdout)
    assert set(map(int, refused)) == expected, refused
    assert all(message.startswith("dry run: aten::") for message in refused.values())
    assert {(f["line"], f["kind"]) for f in errors(report)} == {(line, "contract_violation") for line in expected}
    assert all("(source: " in finding["detail"] for finding in errors(report))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "chip", "status", "words"),
    [("bf16_on_310p.py", "310P", 1, "takes no bfloat16 on 310P"), ("linear_downsample.py", "910B3", 0, "507015")],
)
def test_a_reported_program(tmp_path, program, chip, status, words):
    path = shared_data(f"reported-faults/{program}")
    done, report = dry_run(tmp_path, sys.executable, path, chip=chip, check=False)
    (finding,) = errors(report)
    assert (done.returncode, finding["file"], finding["line"]) == (status, str(path), 4)
    assert words in finding["detail"]


def test_an_ascend_950_speaks_with_fused_operators_in_graphs(checkpoint, on_cpu, tmp_path):
    options = "--dtype", "float32", "--seed", "1", "--max-frames", "4", "--voice", "ryan", "-o", tmp_path / "a.wav"
    _, report = dry_run(tmp_path, *NPU_TTS, "speak", checkpoint(), "Hello.", *SMALL, *options, chip="950")
    want = on_cpu().speak("Hello.", voice="ryan", seed=1, max_frames=4).audio
    assert_same_audio(read_wav(tmp_path / "a.wav"), want, tolerance=1e-3)
    assert (report["chip"], report["cpu_fallbacks"]) == ("950PR", 0)
    assert report["replays"] >= 4
    assert {"aclnnAddRmsNorm", "aclnnSwiGlu", "aclnnScatterPaKvCache", "aclnnApplyTopKTopP"} <= set(report["kernels"])
    assert {finding["kind"] for finding in report["findings"]} == {"blocking_call"}


@pytest.mark.slow
def test_an_ascend_950_fuses_attention_in_its_own_dtype_and_says_that_nz_has_no_stand_in(checkpoint, tmp_path):
    command = *NPU_TTS, "speak", checkpoint(), "Hello.", *SMALL, "--max-frames", "2", "-o", tmp_path / "a.wav"
    done, _ = dry_run(tmp_path, *command, "--nz", chip="950", check=False)
    assert done.returncode and "no private layouts, such as NZ, on the 950" in done.stderr
    _, report = dry_run(tmp_path, *command, chip="950")
    assert "aclnnFusedInferAttentionScoreV5" in report["kernels"]
    assert not errors(report)
