"""The findings for torch's STFT, its inverse and complex tensors."""

import sys
from pathlib import Path

import pytest

from tests.support import dry_run

pytestmark = pytest.mark.dryrun
SPECTRA = Path(__file__).with_name("programs") / "spectra.py"


def test_they_and_no_others_name_the_real_stft_as_their_fix(tmp_path):
    lines = enumerate(SPECTRA.read_text().splitlines(), 1)
    expected = {(number, line.partition("  # ")[2]) for number, line in lines if "  # " in line}
    findings = [
        f for f in dry_run(tmp_path, sys.executable, SPECTRA, chip="950")[1]["findings"] if f["severity"] != "note"
    ]
    assert {(f["line"], f["kind"]) for f in findings if "npu_tts.layers.stft.Stft" in f["fix"]} == expected
    waits = {f["detail"]: f["count"] for f in findings if f["kind"] == "blocking_call"}
    assert waits == {"aten::equal, in torch.istft": 12, "aten::_local_scalar_dense (item, int or if)": 12}
