"""The sampler's distribution against transformers' logits processors, which the reference implementations use."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from npu_tts import InputError
from npu_tts.layers.sampler import Draws, Sampler, Sampling, pack
from npu_tts.ops import Guards
from npu_tts.ops.next_token import penalise

DRAWS = 6000
SETTINGS = [Sampling(0.9, 50, 1.0), Sampling(1.7, 10, 0.8), Sampling(0.6, 0, 0.95), Sampling(3.0, -1, 1.0)]


def sample(target, logits, settings):
    sampler = Sampler(target, "test", len(logits), guarded=True)
    noise = np.random.default_rng(1)
    rows = sampler.rows(pack([Draws(each, noise) for each in settings]).to(target.device))
    logits = logits.to(target.device).expand(len(settings), -1)
    return sampler(logits, rows, 0, Guards(torch.ones_like(logits), torch.zeros_like(logits))).cpu()


@pytest.mark.device
def test_rows_of_one_batch_follow_their_own_distributions(target):
    logits = torch.randn(96, generator=torch.Generator().manual_seed(0))
    drawn = sample(target, logits, SETTINGS * DRAWS).view(DRAWS, -1).T
    for settings, ids in zip(SETTINGS, drawn, strict=True):
        scores = TemperatureLogitsWarper(settings.temperature)(None, logits[None])
        scores = TopKLogitsWarper(settings.top_k)(None, scores) if settings.top_k > 0 else scores
        chances = TopPLogitsWarper(settings.top_p)(None, scores)[0].double().softmax(0)
        counts, kept = ids.bincount(minlength=96), chances > 0
        assert torch.equal(counts > 0, kept), settings
        assert chisquare(counts[kept], DRAWS * chances[kept]).pvalue > 1e-3, settings


def test_a_large_vocabulary_keeps_its_chances(target):
    likely, logits = torch.tensor([0, 1, 2, 255, 256, 3000, 3001, 4199]), torch.full((4200,), -30.0)
    logits[likely] = torch.tensor([0.0, 1.0, -1.0, 0.5, 0.2, 1.5, -0.5, 0.8])
    counts = sample(target, logits, [Sampling(top_k=0)] * 3000).bincount(minlength=4200)[likely]
    assert counts.sum() == 3000
    assert chisquare(counts, 3000 * logits[likely].double().softmax(0)).pvalue > 1e-3
    assert set(sample(target, logits, [Sampling(top_k=3)] * 100).tolist()) == {1, 3000, 4199}


@pytest.mark.device
def test_ties_stay_in_and_greedy_takes_the_first(target):
    logits = torch.tensor([0.0, 2.0, 1.0, 2.0, 1.0, 1.0, -torch.inf, 0.5])
    assert set(sample(target, logits, [Sampling(top_k=3)] * 300).tolist()) == {1, 2, 3, 4, 5}
    assert set(sample(target, logits, [Sampling(temperature=0)] * 50).tolist()) == {1}


@pytest.mark.device
@pytest.mark.parametrize("noise", [0, 1 - 2**-24])
def test_no_noise_draws_a_token_that_was_dropped(target, noise):
    logits = torch.randn(64, 3000, generator=torch.Generator().manual_seed(0)).to(target.device)
    packed = pack([Draws(Sampling(top_k=7))] * 64)
    packed[-1] = noise
    sampler = Sampler(target, "test", 3000)
    drawn = sampler(logits, sampler.rows(packed.to(target.device))).cpu()
    assert (logits.cpu().topk(7).indices == drawn[:, None]).any(1).all()


def test_the_penalty_is_that_of_transformers():
    logits, seen = torch.tensor([[2.0, -2.0, 1.0, -1.0]]), torch.tensor([[0, 1, 1]])
    factors = torch.ones(1, 4).scatter_(1, seen, 1.3)
    assert torch.equal(penalise(logits, factors), RepetitionPenaltyLogitsProcessor(1.3)(seen, logits.clone()))


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": "hot"},
        {"top_k": 1025},
        {"top_k": 2.5},
        {"top_p": 0},
        {"top_p": 1.1},
        {"repetition_penalty": 0},
    ],
)
def test_bad_settings_are_named(bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        Sampling(**bad)
