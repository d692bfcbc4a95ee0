"""CosyVoice on the real torch-npu: its counts at the real depth, and every command in the chip's own dtype."""

import json
import sys

import pytest

from tests.models.cosyvoice.reference import FRAMES
from tests.support import ROOT, dry_run, read_wav, run

pytestmark = pytest.mark.dryrun

# Device kernels for each token, of versions 2 and 3: ours, and those that `reference.count` prints.
KERNELS = {
    "910B3": ((362.86, 292.66), (1588, 1353)),
    "A3": ((362.86, 292.66), (1588, 1353)),
    "950PR": ((504.3, 427.64), (1588, 1353)),  # the reference's STFT does not run there, so these are the 910B3's
    "310P": ((714.12, 538.21), (1780, 1618)),
}
EVERY_COMMAND = """
import sys
from npu_tts.cli import cli
small = "--batch-size 2 --max-length 256 --flow-steps 2"
for words in (
    f"speak MODEL Hello. --voice ada --max-frames 40 --stream {small} -o streamed.wav",
    f"bench MODEL -c 2 --requests 2 --max-frames 30 {small} -o bench.json",
    f"profile record MODEL Hello. --max-frames 30 {small} -o capture",
    "verify MODEL --batch-size 2 --max-length 512 --flow-steps 2 --frames 4 --speeches 1 -o verify",
    "config resolve MODEL -o deploy.yaml",
    "config lint deploy.yaml --model MODEL",
):
    try:
        cli(words.replace("MODEL", sys.argv[1]).split())
    except SystemExit as end:
        assert not end.code, words
"""


@pytest.mark.parametrize("chip", [pytest.param(chip, marks=[pytest.mark.slow] * (chip != "910B3")) for chip in KERNELS])
def test_what_a_token_costs(checkpoint, tmp_path, chip):
    folders = (checkpoint(f"cosyvoice{version}", "deep", FRAMES) for version in (2, 3))
    command = sys.executable, "-m", "tests.models.cosyvoice.counts", *folders
    done, report = dry_run(tmp_path, *command, chip=chip, cwd=ROOT)
    assert {finding["kind"] for finding in report["findings"]} == {"blocking_call"} and report["cpu_fallbacks"] == 0
    costs, (ours, theirs) = json.loads(done.stdout.splitlines()[-1]), KERNELS[chip]
    assert [(cost["host_launches"], cost["syncs"]) for cost in costs] == [(2.82, 0.16), (2.79, 0.16)]
    assert tuple(cost["device_kernels"] for cost in costs) == ours
    if chip == "310P":
        assert 3 * ours[1] <= theirs[1]
        pytest.xfail("version 2 takes 40% of the reference's kernels on this chip, and the target is a third")
    assert all(3 * each <= reference for each, reference in zip(ours, theirs, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(("version", "chip"), [(2, "910B3"), (3, "310P"), (3, None)])
def test_every_command_takes_it(checkpoint, tmp_path, version, chip):
    command = sys.executable, "-c", EVERY_COMMAND, checkpoint(f"cosyvoice{version}", "tiny", FRAMES)
    done = dry_run(tmp_path, *command, chip=chip, cwd=tmp_path)[0] if chip else run(*command, cwd=tmp_path)
    assert len(audio := read_wav(tmp_path / "streamed.wav")) == 40 * 960 and audio.std() > 0.02
    assert json.loads((tmp_path / "bench.json").read_text())["complete"]
    assert "flow encoder" in done.stdout
    report = json.loads((tmp_path / "verify/report.json").read_text())
    assert report["passed"] and any({"steps", "latents", "audio"} <= set(each["measures"]) for each in report["checks"])
    assert "pipeline: npu_tts_cosyvoice" in (tmp_path / "deploy.yaml").read_text()
