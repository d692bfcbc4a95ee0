"""transformers' models on the CPU. `test_dry_run.py` runs the tiny ones on transformers 5 too."""

import pytest
import torch
import transformers

import npu_tts
from tests.porting.language import padded_logits, tiny, trained
from tests.porting.parts import assert_all_ran, assert_close, optimized_beside, sample, shaken, swapped

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.heavy]
ALL = {"rms_norm", "swiglu", "rope", "attention"}
FAMILIES = {
    "llama": ({}, ALL),
    "qwen2": ({}, ALL),
    "qwen3": ({}, ALL),
    "mistral": ({"sliding_window": 4}, ALL),
    "phi3": ({}, ALL),
    "gemma": ({}, ALL - {"swiglu"}),
    "gemma2": ({"sliding_window": 4, "query_pre_attn_scalar": 20}, ALL - {"swiglu"}),
    "phi": ({}, {"rope", "attention"}),
    "glm": ({}, ALL - {"rope"}),
    "cohere": ({}, {"swiglu", "attention"}),
}


@pytest.mark.slow
def test_trained_weights_give_the_same_64_greedy_tokens():
    """One forward pass of the plain model over those tokens shows which token it would choose after each."""
    model, greedy = trained()
    report = npu_tts.optimize(model)
    prompt, got = greedy(64)
    report.undo()
    logits = model(torch.tensor([prompt + got[:-1]])).logits[0, len(prompt) - 1 :]
    logits[:, model.generation_config.eos_token_id] = -torch.inf  # as `greedy` does
    assert len(got) == 64 and len(set(got)) > 20
    assert logits.argmax(1).tolist() == got
    assert (len(report.changed), report.skipped) == (30 * 5 + 1, [])
    assert_all_ran(report)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_left_padded_batch(family):
    settings, operators = FAMILIES[family]
    model = tiny(family, **settings)
    report, plain = optimized_beside(model)
    assert swapped(report) == operators
    assert_close(padded_logits(model), padded_logits(plain))
    assert_all_ran(report)


def test_partial_rope_in_one_function_runs_its_own_code():
    model = tiny("phi3", partial_rotary_factor=0.5)
    report, plain = optimized_beside(model)
    assert_close(padded_logits(model), padded_logits(plain))
    assert "as in partial RoPE" in str(report)


def test_eager_attention_keeps_its_soft_cap_and_its_weights():
    model = tiny("gemma2", attn_logit_softcapping=1.0, attn_implementation="eager")
    report, plain = optimized_beside(model)
    assert "attn_implementation='sdpa'" in str(report)
    for _ in range(2):
        ours, theirs = (each(torch.tensor([[5, 6, 7]]), output_attentions=True) for each in (model, plain))
        assert_close(ours.attentions[1], theirs.attentions[1])


def test_a_static_cache_an_example_and_save_pretrained(tmp_path):
    model = tiny("llama")
    want = padded_logits(model)
    report = npu_tts.optimize(model, {"input_ids": torch.tensor([[5]])})
    assert_close(padded_logits(model, cache_implementation="static"), want)
    assert_all_ran(report)
    model.save_pretrained(tmp_path)
    assert_close(padded_logits(type(model).from_pretrained(tmp_path)), want)


def test_dac():
    config = transformers.DacConfig(
        encoder_hidden_size=4, decoder_hidden_size=16, downsampling_ratios=[2, 2], n_codebooks=2
    )
    model = transformers.DacModel(config)
    model.apply_weight_norm()
    latents = sample(1, config.hidden_size, 9)
    want = shaken(model).decoder(latents)
    report = npu_tts.optimize(model.decoder)
    assert swapped(report) == {"snake", "weight_norm"} and not report.skipped
    assert_close(model.decoder(latents), want)
    assert_all_ran(report)
