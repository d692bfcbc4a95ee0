"""Under the dry run the timer reads the estimate, and the fault `slow` makes a kernel take ten times as long."""

import json
import os
import re
import sys

import numpy as np
import pytest

from tests.selfcheck.speaker import SETTINGS, SIZES, TEXTS
from tests.selfcheck.test_faults import under_dry_run
from tests.support import ROOT, assert_same_audio, run

pytestmark = pytest.mark.dryrun
HALF = {"dtype": "bfloat16"}
# It writes a package whose only work is to note where it was installed.
COMPILER = """#!/bin/sh
echo "$@" >> "$(dirname "$0")/calls"
{extra}
while [ "$1" != -o ]; do shift; done
printf '#!/bin/sh\\ntouch "${{1#*=}}/installed"\\n' > "$2/static.run" && chmod +x "$2/static.run"
"""


@pytest.fixture
def starts(checkpoint, tmp_path):
    def outcomes(faults, *options, compiler=None, before=""):
        path, result = os.environ["PATH"], tmp_path / "result.json"
        if compiler is not None:
            (tmp_path / "op_compiler").write_text(COMPILER.format(extra=compiler))
            (tmp_path / "op_compiler").chmod(0o755)
            path = f"{tmp_path}{os.pathsep}{path}"
        program = f"{before}\nimport runpy; runpy.run_module('tests.selfcheck.speaker', run_name='__main__')"
        command = sys.executable, "-c", program, checkpoint(), result, json.dumps(options)
        run(*under_dry_run(tmp_path, faults, *command, NPU_TTS_AUTOTUNE=1, PATH=path), cwd=ROOT)
        return json.loads(result.read_text())

    return outcomes


def rows(outcome, name):
    return re.findall(rf"^  {name}  +(.*)", outcome.get("table") or pytest.fail(outcome["error"]), re.MULTILINE)


def test_the_fastest_is_used_for_each_batch_size_and_cached(starts, on_cpu):
    faults = "slow:npu_swiglu", "slow:triton.short_attention@2", "crash:npu_scatter_pa_kv_cache"
    first, second = starts(faults, *[{"batch_size": 2, "strict": True}] * 2)
    assert "reference in talker: timed faster than npu_swiglu" in rows(first, "swiglu"), "only its prefill calls it"
    assert sorted(rows(first, "short_attention")) == [
        "in parts in predictor: timed faster than triton for batches of 2",
        "triton in predictor",
    ]
    assert rows(first, "rms_norm") == ["npu_rms_norm"]
    assert "npu_scatter_pa_kv_cache" not in str(rows(first, "kv_write")), (
        "that challenger crashed, which strict mode allows"
    )
    assert (first["children"], second["children"]) == (2, 0)
    assert first["table"].partition("Triton")[2] == second["table"].partition("Triton")[2]
    assert first["counts"] == second["counts"]
    for got, want in zip(first["audio"], on_cpu(fused=False, **SIZES).speak_many(TEXTS, **SETTINGS), strict=True):
        assert_same_audio(np.array(got), want.audio)


@pytest.mark.slow
def test_nz_wins_if_it_is_faster(starts):
    (outcome,) = starts(["slow:nd"], HALF | {"off": "triton"})
    assert "NZ in talker, predictor, predictor heads: timed faster than ND" in rows(outcome, "weights")
    assert outcome["children"] == 2, "the second one checks the model with NZ weights"


@pytest.mark.slow
def test_with_no_fault_nz_gains_too_little_and_int8_is_said_to_be_slower(starts):
    (outcome,) = starts([], HALF | {"int8": True})
    assert any(re.fullmatch("ND in talker.*: NZ was timed no faster", row) for row in rows(outcome, "weights"))
    assert "int8 in predictor: timed slower than bfloat16 for batches of 1" in rows(outcome, "weights")
    assert rows(outcome, "static kernels") == ["not used: CANN's op_compiler is not on PATH"]


@pytest.mark.slow
def test_static_kernels_are_kept_and_super_kernels_gain_too_little(starts, tmp_path):
    first, second = starts([], *[{"off": "triton"}] * 2, compiler="")
    assert re.fullmatch(
        r"static kernels, timed 4\.\d% faster: super kernels gained [12]\.\d%", *rows(first, "static kernels")
    )
    assert rows(second, "static kernels") == rows(first, "static kernels")
    assert (first["children"], second["children"]) == (3, 0)
    calls = (tmp_path / "calls").read_text().splitlines()
    assert ["--enable_super_kernel" in call for call in calls] == [False, True]
    assert all(re.match(r"-p \S+_opcompile -v Ascend910B3 -j \d+ -o ", call) for call in calls)
    assert [path.parent.name for path in tmp_path.glob("self-check/*/triton/*/installed")] == ["static"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "compiler", "seconds", "remark"),
    [
        (["slow:static"], "", 300, r"not used: static kernels gained -\d+.*super kernels without Triton gained -.*"),
        (["slow:triton"], "", 300, r"static kernels without Triton, timed .* faster: super kernels gained .*"),
        ([], "echo no such chip; exit 3", 300, r"not used: static kernels raised .*status 3: no such chip.*"),
        ([], "sleep 600", 20, r"not used: static kernels would add over 20 s to a first start, which .* allows"),
    ],
    ids=["slower", "with and without Triton", "the compiler fails", "it takes too long"],
)
def test_a_candidate_that_loses_is_no_fallback(starts, faults, compiler, seconds, remark):
    before = f"from npu_tts.engine.selfcheck import compiled; compiled.SECONDS = {seconds}"
    (outcome,) = starts(faults, {"strict": True}, compiler=compiler, before=before)
    assert re.fullmatch(remark, *rows(outcome, "static kernels"))
