"""Checks on the real torch-npu. `test_dry_run.py` runs them under the dry run, for each chip."""

import copy
import functools

import pytest
import torch
import transformers

import npu_tts
from npu_tts.dryrun import counting
from npu_tts.porting import implementations
from tests.porting import language, parts
from tests.porting.language import tiny, trained
from tests.porting.parts import assert_all_ran, assert_close, optimized_beside, sample

pytestmark = pytest.mark.usefixtures("no_grad")
CHIP = implementations.hardware(torch.device("npu:0"))
HALF = torch.float16 if CHIP == "310P" else torch.bfloat16
# SmolLM2's host launches per token in float32, before and after, by transformers' major version. docs/optimize.md too.
LAUNCHES = {("910B", "4"): (1206, 541), ("A3", "5"): (1144, 539), ("310P", "4"): (1446, 631)}
# Padding on the left gives the prefill rows with nothing to see, which Ascend's fused SDPA does not define.
padded_logits = functools.partial(language.padded_logits, hidden=slice(1, 3))


def test_launches_per_token_are_halved():
    model, greedy = trained("npu")

    def per_token():
        greedy(2)
        with counting() as short:
            greedy(2)
        with counting() as long:
            tokens = greedy(3)
        return long - short, tokens

    before, want = per_token()
    report = npu_tts.optimize(model)
    after, got = per_token()
    assert got == want
    assert 2 * after["host_launches"] <= before["host_launches"]
    assert (before["host_launches"], after["host_launches"]) == LAUNCHES[CHIP, transformers.__version__[0]]
    assert after["syncs"] == before["syncs"]
    assert_all_ran(report)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (HALF, 5e-2)])
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_a_padded_batch_after_a_move(family, dtype, tolerance):
    model = tiny(family, **{"sliding_window": 4, "query_pre_attn_scalar": 50} if family == "gemma2" else {})
    report, plain = optimized_beside(model)
    assert_close(padded_logits(model.to("npu", dtype)), padded_logits(plain.to("npu", dtype)), tolerance)
    assert_all_ran(report)
    vendors = ["npu_rms_norm", "npu_apply_rotary_pos_emb"]
    if dtype is HALF:
        vendors.append("npu_incre_flash_attention" if CHIP == "310P" else "npu_fused_infer_attention_score")
    assert all(f"implementation: {name} on {CHIP}" in str(report) for name in vendors), report


def test_sizes_outside_a_contract_are_reported():
    model = tiny("llama", head_dim=24, intermediate_size=20).to("npu", HALF)
    report, plain = optimized_beside(model)
    assert_close(padded_logits(model), padded_logits(plain), 5e-2)
    assert "needs heads of 64 or 128" in str(report) and "in steps of 16" in str(report)
    assert ("a width that 32 divides" in str(report)) == (CHIP == "310P")


@pytest.mark.parametrize("shape", [(1, 1), (2, 3)])
def test_q_and_k_are_not_overwritten(shape):
    model, x = parts.shaken(parts.Attention()).npu(), sample(*shape, parts.WIDTH).npu()
    report, plain = optimized_beside(model)
    assert_close(model(x), plain(x))
    assert_all_ran(report)


def test_every_operator_with_new_weights_and_in_a_graph():
    model, x = parts.everything(), sample().npu()
    report, plain = optimized_beside(model)
    model.npu()(x)
    model.load_state_dict(parts.shaken(plain).state_dict())
    assert_close(model(x), plain(sample()))
    with counting() as counts:
        model[3:](x)
    assert (counts["host_launches"], counts["syncs"]) == ((4 if CHIP == "310P" else 1) + counts_of_convolutions(x), 0)
    assert_close(copy.deepcopy(model)(x), model(x))

    graphed = npu_tts.Graphed(model[:4], [(x,)])
    assert_close(graphed(2 * x), plain[:4](2 * sample()))
    assert_all_ran(report)


def counts_of_convolutions(x):
    convolutions = torch.nn.Sequential(*(kind(32, 32, 1) for kind in (torch.nn.Conv1d, torch.nn.ConvTranspose1d))).npu()
    with counting() as counts:
        convolutions(x)
    return counts["host_launches"]
