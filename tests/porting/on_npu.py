"""Checks on the real torch-npu. `test_dry_run.py` runs them under the dry run, for each chip."""

import copy
import functools

import pytest
import torch
import transformers

import npu_tts
from npu_tts.dryrun import counting
from npu_tts.porting import implementations
from tests.porting import language, parts, speech, spelled
from tests.porting.language import tiny, trained
from tests.porting.parts import assert_all_ran, assert_close, optimized_beside, sample

pytestmark = pytest.mark.usefixtures("no_grad")
CHIP = implementations.hardware(torch.device("npu:0"))
HALF = torch.float16 if CHIP == "310P" else torch.bfloat16
# SmolLM2's host launches per token in float32, before and after, by transformers' major version. docs/optimize.md too.
LAUNCHES = {("910B", "4"): (1206, 541), ("A3", "5"): (1144, 539), ("310P", "4"): (1446, 631)}
# Host launches and waits before, and the same after. docs/optimize.md too.
SPEECH = {
    "speecht5": {"910B": (193, 0, 146, 1), "A3": (200, 2, 153, 3), "310P": (193, 0, 175, 0)},
    "bark": {"910B": (243, 0, 148, 1), "A3": (228, 1, 144, 1), "310P": (243, 0, 231, 0)},
    "bark fine": {"910B": (184, 1, 136, 1), "A3": (184, 1, 136, 1), "310P": (184, 1, 172, 1)},
    "vits": {"910B": (1260, 40, 1152, 40), "A3": (1356, 96, 1248, 96), "310P": (1274, 40, 1166, 40)},
}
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


def counted(function, *args, **kwargs):
    with counting() as counts:
        result = function(*args, **kwargs)
    return result, (counts["host_launches"], counts["syncs"])


def a_step(run):
    """The result of three steps, and what the third one costs."""

    def costs(model):
        run(model, 2)
        (_, short), (result, long) = (counted(run, model, steps) for steps in (2, 3))
        return result, (long[0] - short[0], long[1] - short[1])

    return costs


def a_call(run):
    return lambda model: (run(model), counted(run, model)[1])


SPEECH_MODELS = {
    "speecht5": (speech.speecht5, a_step(lambda model, steps: speech.spectrogram(model, steps, rows=1))),
    "bark": (speech.bark, a_step(lambda model, steps: speech.bark_logits(model, steps, speech.PADDED[:1]))),
    "bark fine": (functools.partial(speech.bark, fine=True), a_call(speech.fine_logits)),
    "vits": (speech.vits, a_call(lambda model: speech.waveform(model, rows=1))),
}


@pytest.mark.parametrize("name", SPEECH_MODELS)
def test_launches_of_speech_models_at_their_released_depth(name):
    build, costs = SPEECH_MODELS[name]
    model = build(deep=True).npu()
    want, before = costs(model)
    npu_tts.optimize(model)
    got, after = costs(model)
    assert_close(got, want, 1e-4)
    assert (*before, *after) == SPEECH[name][CHIP]


@pytest.mark.parametrize(("build", "run"), [(speech.speecht5, speech.spectrogram), (speech.bark, speech.bark_logits)])
def test_a_padded_batch_of_speech_in_half_precision(build, run):
    report, plain = optimized_beside(model := build())
    assert_close(run(model.to("npu", HALF)), run(plain.to("npu", HALF)), 5e-2)
    attention = "npu_incre_flash_attention" if CHIP == "310P" else "SDPA"
    assert all(f"implementation: {name} on {CHIP}" in str(report) for name in ("npu_add_layer_norm", attention)), report


def one_query():
    q, k, v = (x.to("npu", HALF) for x in spelled.heads())
    return q[:, :, :1].contiguous(), k, v


def test_a_mask_is_read_once_until_it_changes():
    report, plain = optimized_beside(model := spelled.InPlace())
    inputs, mask = one_query(), spelled.HIDDEN.npu()
    model(*inputs, mask)
    assert counted(model, *inputs, mask[..., :5])[1][1] == 0
    mask[0, ..., :2] = True
    got, (_, waits) = counted(model, *inputs, mask)
    assert_close(got, plain(*inputs, mask), 2e-2)
    assert waits == 1
    assert_all_ran(report)
    with torch.inference_mode():
        assert counted(model, *inputs, mask.clone())[1][1] == 0
    assert [counted(model, *inputs, mask.clone())[1][1] for _ in range(5)] == [1, 1, 0, 0, 0]


def test_spelled_out_attention_in_a_graph_follows_its_mask():
    report, plain = optimized_beside(model := spelled.InPlace())
    inputs, mask = one_query(), spelled.HIDDEN.npu()
    assert_close(npu_tts.Graphed(model, [inputs])(*inputs), plain(*inputs), 2e-2)
    assert "npu_" in report.changed[0].forms[-1]
    graphed = npu_tts.Graphed(model, [(*inputs, torch.zeros_like(mask))])
    assert_close(graphed(*inputs, mask), plain(*inputs, mask), 2e-2)
    assert "its mask cannot be read during a capture" in report.changed[0].fallbacks
