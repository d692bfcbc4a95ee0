"""On SYNTHETIC captures."""

import inspect
import re

import pytest

from npu_tts.cli.profile import record
from npu_tts.profiler import advice
from tests.profiler.helpers import report_of
from tests.profiler.synthetic import ENGINE, Synthetic, speech

SPELLINGS = {  # as the makers' code and transformers issue them
    "rms_norm": "Cast Pows ReduceMean Add Rsqrt Mul Cast Mul",
    "rope": "Mul Slice Slice Neg ConcatD Mul Add",
    "swiglu": "Swish MatMulV2 Mul",
    "attention": "BatchMatMul Muls Add Cast SoftmaxV2 Cast BatchMatMul",
    "snake": "Mul Sin Pows Mul Add",
    "sampling": "Sort SoftmaxV2 Cumsum",
    "add_rms_norm": "Add RmsNorm",
}


def eager(folder, kinds, gap=0, level0=False, **engine):
    """Each kernel lasts a microsecond, or five on the AI CPU."""
    with Synthetic(folder, level0=level0) as capture:
        time = 0
        for kind in kinds:
            length, core = (5000, "AI_CPU") if kind == "Unique" else (1000, "AI_CORE")
            capture.eager(kind, time, time + 400, length, core=core)
            time += length + gap
        capture.range("stage:talker", 0, time)
        if engine:
            capture.note("engine", 0, **ENGINE | {"operators": []} | engine)
    return report_of(folder)


@pytest.mark.parametrize("level0", [False, True])
def test_each_operator_is_found_in_its_plain_spelling(tmp_path, level0):
    layer = " MatMulV2 MatMulV2 ".join([*SPELLINGS.values(), ""]).split()
    found = eager(tmp_path, layer * 4, level0=level0)["fusable"]
    assert {run["operator"]: (run["repeats"], run["stage"]) for run in found} == dict.fromkeys(SPELLINGS, (4, "talker"))
    assert {run["operator"]: run["kernel_count"] for run in found}["swiglu"] == 8  # the linear layer stays


def test_the_fused_forms_and_rare_runs_are_left_alone(tmp_path):
    fused = "AddRmsNorm MatMulV2 SwiGlu Mul Sin Mul Addcmul ApplyTopKTopPWithSorted Add ArgMaxV2"
    assert eager(tmp_path, fused.split() * 9 + SPELLINGS["rope"].split() * 2)["fusable"] == []


def test_advice_is_ranked_by_the_time_at_stake(tmp_path):
    off = {"operator": "rope", "form": "reference", "reason": "fused operators are switched off"}
    graphs = [{"name": "frame", "graphs": 0, "reason": "graphs are switched off"}]
    kinds = [*SPELLINGS["rope"].split(), "Unique", "TransData", "TransData", "Cast"] * 5
    report = eager(tmp_path, kinds, gap=2000, operators=[off], graphs=graphs)
    fixes = ("--eager", "--no-fused", "AI Core has", "allow_internal_format", "--dtype bfloat16")
    assert [fix in item["fix"] for item, fix in zip(report["advice"], fixes, strict=True)] == [True] * 5
    assert [item["at_stake_ns"] for item in report["advice"][1:]] == [35_000, 25_000, 10_000, 5000]


def test_a_refused_form_and_too_many_graphs_give_their_reasons(tmp_path):
    refused = {"operator": "attention", "form": "reference", "reason": "it has no float32"}
    graphs = [{"name": "frame", "graphs": 0, "reason": "needs 9 of the 8 graphs allowed"}]
    kinds = SPELLINGS["attention"].split() * 3
    first, second, *_ = eager(tmp_path, kinds, gap=2000, operators=[refused], graphs=graphs)["advice"]
    assert "max_num_seqs" in first["fix"]
    assert "it has no float32" in second["fix"]


def test_a_triton_kernel_confirms_its_fast_path_by_its_name(tmp_path):
    chosen = {"split_qkv": "triton", "next_token": "triton", "gumbel": "in parts", "snake": "addcmul"}
    forms = [{"operator": operator, "form": form} for operator, form in chosen.items()]
    forms[2]["reason"] = "Triton is switched off"
    report = eager(tmp_path, ["split_qkv"] * 4, operators=forms)
    paths = [(path["kernel_count"], path["active"]) for path in report["fast_paths"][1:]]
    assert paths == [(4, True), (0, False), (0, False), (None, None)]
    findings = " ".join(item["finding"] for item in report["advice"])
    assert "without our Triton kernels: gumbel." in findings
    assert "the fast path next_token, but no kernel" in findings


def test_a_frame_near_the_bandwidth_floor_is_told_to_read_fewer_bytes(tmp_path):
    for int8 in (False, True):
        with Synthetic(tmp_path / str(int8)) as capture:
            speech(capture, weight_bytes={"talker": 50_000_000}, int8=int8)
        assert ("--int8" in report_of(tmp_path / str(int8))["advice"][0]["fix"]) != int8


def test_every_flag_that_advice_names_exists():
    named = set(re.findall(r"--[a-z][a-z0-9-]+", inspect.getsource(advice)))
    others = {"--deploy-config", "--hf-overrides", "--report"}  # of vLLM-Omni and the dry run
    assert named - others <= {flag for option in record.params for flag in option.opts + option.secondary_opts}
