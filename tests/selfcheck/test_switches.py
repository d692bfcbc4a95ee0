"""Off switches and strict mode, and what counts as a disagreement."""

import math

import pytest
import torch

import npu_tts
from npu_tts import InputError, ops
from npu_tts.engine.selfcheck.graphs import require_agreement
from npu_tts.engine.selfcheck.journal import Disagreement
from npu_tts.ops.compare import distance
from npu_tts.ops.policy import FastPathPolicy

SMALL = {"device": "cpu", "batch_size": 1, "max_length": 256, "chunk_frames": 1}


def test_the_cpu_starts_no_child_and_has_the_switches(checkpoint, monkeypatch):
    monkeypatch.setenv("NPU_TTS_SELF_CHECK", "1")
    monkeypatch.setenv("NPU_TTS_OFF", " rms_norm, sampling:topk,")
    load = npu_tts.load
    monkeypatch.setattr("npu_tts.engine.selfcheck.process.Child", None)
    engine = load(checkpoint(), off=["attention:torch"], strict=True, **SMALL).engine
    off = {choice.operator for choice in engine.target.choices if choice.reason.endswith("is switched off")}
    assert off == {"rms_norm", "sampling", "attention"}
    assert "self-check        not needed on cpu" in engine.describe() and "self_check" not in engine.cold_start
    assert not load(checkpoint(), off="fused", **SMALL).engine.target.fused


@pytest.mark.parametrize(
    ("options", "variables", "message"),
    [
        ({"off": ["swigloo"]}, {}, "no fast path 'swigloo'.*npu_swiglu"),
        ({"off": ["graph:fram"]}, {}, "no graph:fram .*graph:frame"),
        ({"strict": "no"}, {}, "strict must be true or false"),
        ({}, {"NPU_TTS_STRICT": "maybe"}, "NPU_TTS_STRICT must be 1 or 0"),
        ({}, {"NPU_TTS_SELF_CHECK_SECONDS": "nan"}, "number of seconds"),
    ],
)
def test_a_mistyped_switch_is_refused(checkpoint, monkeypatch, options, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=message):
        npu_tts.load(checkpoint(), **SMALL, **options)


def test_a_kernels_name_switches_off_each_form_that_launches_it():
    def left(path):
        policy = FastPathPolicy({path: "is switched off"})
        return [
            form.name
            for form in ops.ATTENTION.implementations[:2]
            if not policy.against_implementation(ops.ATTENTION, form)
        ]

    assert left("npu_fused_infer_attention_score") == []
    assert left("attention:npu_fused_infer_attention_score") == ["pse_shift"]


def test_every_operator_has_examples_to_be_tried_on():
    unset = ops.contract.Operator.examples
    assert not [op.name for op in vars(ops).values() if isinstance(op, ops.contract.Operator) and op.examples is unset]


def test_distance():
    want, ids = torch.ones(1000), torch.arange(8)
    assert distance(want * 1.001, want) == pytest.approx(100, rel=0.01)
    assert distance(want.index_fill(0, ids[:1], math.nan), want) == distance(want[1:], want) == math.inf
    assert distance(want, 0 * want) == distance(ids.clamp(max=6), ids) == math.inf
    assert distance(ids.clamp(max=5), ids, near_ties=True) == 0 < distance(ids.clamp(max=4), ids, near_ties=True)


def test_a_replay_may_differ_only_as_much_as_eager_steps_do():
    eager = torch.ones(8)
    require_agreement([eager * 1.001], eager, lambda: eager * 0.999)
    for again in (eager, eager * 1.0001):
        with pytest.raises(Disagreement):
            require_agreement([eager, eager * 1.001], eager, again.clone)
