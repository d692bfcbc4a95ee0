"""CosyVoice on the real torch-npu: its counts at the real depth, and every command in the chip's own dtype."""

import json
import sys
from unittest import mock

import pytest

from npu_tts.models import make_checkpoint
from npu_tts.models.cosyvoice import releases
from tests.models.cosyvoice.reference import FRAMES
from tests.support import ROOT, dry_run, in_one_python, read_wav, run

pytestmark = pytest.mark.dryrun

# Device kernels for each token, of versions 2 and 3: ours, and those that `reference.count` prints.
KERNELS = {
    "910B3": ((353.38, 286.6), (1588, 1353)),
    "A3": ((353.38, 286.6), (1588, 1353)),
    "950PR": ((477.84, 410.58), (1588, 1353)),  # the reference's STFT does not run there, so these are the 910B3's
    "310P": ((576.61, 477.71), (1780, 1618)),
}
SMALL = "--batch-size 2 --max-length 256 --flow-steps 2"
COMMANDS = (
    f"speak MODEL Hello. --voice ada --max-frames 40 --stream {SMALL} -o streamed.wav",
    f"bench MODEL -c 2 --requests 2 --max-frames 30 {SMALL} -o bench.json",
    f"profile record MODEL Hello. --max-frames 30 {SMALL} -o capture",
    "verify MODEL --batch-size 2 --max-length 512 --flow-steps 2 --frames 4 --speeches 1 -o verify",
    "config resolve MODEL -o deploy.yaml",
    "config lint deploy.yaml --model MODEL",
)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Both versions at the real depth. Their language model has two KV heads, as the releases have."""

    def language(size, usual=releases.language):
        return usual(size) | {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}

    folders = [tmp_path_factory.mktemp("deep") / "model" for _ in (2, 3)]
    with mock.patch.object(releases, "language", language):
        for version, folder in enumerate(folders, 2):
            make_checkpoint(f"cosyvoice{version}", folder, "deep", frames=FRAMES)
    return folders


@pytest.mark.parametrize("chip", [pytest.param(chip, marks=[pytest.mark.slow] * (chip != "910B3")) for chip in KERNELS])
def test_what_a_token_costs(deep, tmp_path, chip):
    command = sys.executable, "-m", "tests.models.cosyvoice.counts", *deep
    done, report = dry_run(tmp_path, *command, chip=chip, cwd=ROOT)
    assert {finding["kind"] for finding in report["findings"]} == {"blocking_call"} and report["cpu_fallbacks"] == 0
    costs, (ours, theirs) = json.loads(done.stdout.splitlines()[-1]), KERNELS[chip]
    assert [(cost["host_launches"], cost["syncs"]) for cost in costs] == [(2.73, 0.16)] * 2
    assert tuple(cost["device_kernels"] for cost in costs) == ours
    assert all(3 * each <= reference for each, reference in zip(ours, theirs, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(("version", "chip"), [(2, "910B3"), (3, "310P"), (3, None)])
def test_every_command_takes_it(checkpoint, tmp_path, version, chip):
    command = in_one_python(COMMANDS, checkpoint(f"cosyvoice{version}", "tiny", FRAMES))
    done = dry_run(tmp_path, *command, chip=chip, cwd=tmp_path)[0] if chip else run(*command, cwd=tmp_path)
    assert len(audio := read_wav(tmp_path / "streamed.wav")) == 40 * 960 and audio.std() > 0.02
    assert json.loads((tmp_path / "bench.json").read_text())["complete"]
    assert "flow encoder" in done.stdout
    report = json.loads((tmp_path / "verify/report.json").read_text())
    assert report["passed"] and any({"steps", "latents", "audio"} <= set(each["measures"]) for each in report["checks"])
    assert "pipeline: npu_tts_cosyvoice" in (tmp_path / "deploy.yaml").read_text()
