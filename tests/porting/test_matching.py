"""What is swapped and what is left alone."""

import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import npu_tts
from tests.porting import parts
from tests.porting.parts import MLP, WIDTH, Attention, RMSNorm, Snake, assert_close, optimized_beside, rms, sample

pytestmark = pytest.mark.usefixtures("no_grad")


class Halves(nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.gate = gate

    def forward(self, x):
        halves = x.chunk(2, -1)
        return F.silu(halves[self.gate]) * halves[1 - self.gate]


class Counting(RMSNorm):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(len(x))
        return super().forward(x)


MATCHES = {
    "plain": (RMSNorm, "times weight, eps 1e-06"),
    "zeros": (lambda: RMSNorm(fill=0.0), "times weight"),
    "gemma": (lambda: RMSNorm(lambda x, w: rms(x) * (1 + w), fill=0.0), "times 1 + weight"),
    "another eps than it says": (lambda: RMSNorm(lambda x, w: rms(x, 1e-3) * w), "eps 0.001"),
    "torch's": (lambda: nn.RMSNorm(WIDTH), "eps 1.19209e-07"),
    "no gain": (lambda: nn.RMSNorm(WIDTH, 1e-5, elementwise_affine=False), "no gain"),
    "mlp": (MLP, "gate and up as one matmul"),
    "biased mlp": (lambda: MLP(lambda g, u: u * u.sigmoid() * g, bias=True), "up and gate as one matmul"),
    "halves": (lambda: Halves(0), "halves of its input"),
    "snake": (Snake, "sin(alpha x)^2 / (alpha + 1e-09)"),
    "snake beta": (lambda: Snake(beta=True), "sin(alpha x)^2 / (beta + 1e-09)"),
    "log snake": (lambda: Snake(log=True), "(exp(alpha) + 1e-09)"),
    "log snake beta": (lambda: Snake(True, True), "sin(exp(alpha) x)^2 / (exp(beta) + 1e-09)"),
    "hook": (lambda: nn.utils.weight_norm(nn.Conv1d(WIDTH, 4, 3), dim=None), "folded"),
    "parametrization": (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(WIDTH, 4, 3), dim=2), "folded"),
}
NEAR_MISSES = {
    "centred": (lambda: RMSNorm(lambda x, w: rms(x - x.mean(-1, keepdim=True)) * w), "differs"),
    "eps outside": (lambda: RMSNorm(lambda x, w: x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6) * w), "differs"),
    "weight squared": (lambda: RMSNorm(lambda x, w: rms(x) * w * w), "differs"),
    "weight first": (lambda: RMSNorm(lambda x, w: rms(x * w)), "differs"),
    "far clamp": (lambda: RMSNorm(lambda x, w: rms(x.clamp(-1e9, 1e9)) * w), "clamp"),
    "long input": (lambda: RMSNorm(lambda x, w: rms(x, 1e-6 if x.shape[1] < 9000 else 0.1) * w), "length"),
    "one token": (lambda: RMSNorm(lambda x, w: rms(x) * w if x.shape[1] > 1 else x), "length"),
    "in place": (lambda: RMSNorm(lambda x, w: x.copy_(rms(x) * w)), "writes into its input"),
    "noise": (lambda: RMSNorm(lambda x, w: rms(x) * w + 0 * torch.randn_like(x)), "random"),
    "python's noise": (lambda: RMSNorm(lambda x, w: rms(x) * w + 0 * random.random()), "random"),
    "stateful": (Counting, "keeps state"),
    "gelu": (lambda: MLP(lambda g, u: F.gelu(g) * u), "differs"),
    "soft cap": (lambda: MLP(lambda g, u: F.silu(g) * 1e9 * (u / 1e9).tanh()), "tanh"),
    "cosine": (lambda: Snake(wave=torch.cos), "differs"),
    "capped wave": (lambda: Snake(wave=lambda x: x.clamp(-1e9, 1e9).sin()), "clamp"),
}


@pytest.mark.parametrize("name", MATCHES)
def test_a_match_holds_for_weights_that_come_later(name):
    build, detail = MATCHES[name]
    model = build()
    report, plain = optimized_beside(model)
    (change,) = report.changed
    assert detail in change.detail
    for scale in (1e-4, 1, 300):
        model.load_state_dict(parts.shaken(plain).state_dict())
        assert_close(model(sample(scale=scale)), plain(sample(scale=scale)))
    parts.assert_all_ran(report)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    build, reason = NEAR_MISSES[name]
    model = build()
    generators = torch.get_rng_state(), random.getstate()
    report = npu_tts.optimize(model)
    assert not report.changed
    assert any(reason in skip.reason for skip in report.skipped), report
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert not getattr(model, "seen", None)


def test_ordinary_layers_are_neither_swapped_nor_reported():
    model = nn.Sequential(nn.LayerNorm(4), nn.BatchNorm1d(4), nn.PReLU(4), nn.Dropout(), nn.LazyLinear(4), Halves(1))
    assert str(npu_tts.optimize(model)) == "Changed 0:\nSkipped 0:"
    assert model[1].num_batches_tracked == 0


def test_each_kind_of_call_is_confirmed_by_itself():
    model = parts.shaken(RMSNorm(lambda x, w: rms(x) * w if x.dim() != 2 else x * w))
    report, plain = optimized_beside(model)
    for x in (sample(), sample(3, WIDTH), sample(WIDTH), sample(0, 2, WIDTH), sample().double()):
        assert_close(model(x=x), plain(x))
    assert len(report.changed[0].fallbacks) == 3


def test_a_changed_setting_or_submodule_is_noticed():
    model = parts.shaken(nn.Sequential(RMSNorm(), MLP()))
    _, plain = optimized_beside(model)
    model(sample())
    for changed in (model, plain):
        changed[0].eps, changed[1].act = 0.5, nn.GELU()
    assert_close(model(sample()), plain(sample()))


def interleaved(q, k, cos, sin):
    return tuple(x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin for x in (q, k))


def test_rope_is_judged_by_its_values(monkeypatch):
    model = parts.shaken(Attention(scale=0.3))
    report, plain = optimized_beside(model)
    assert parts.swapped(report) == {"rope", "attention"}
    assert_close(model(sample()), plain(sample()))
    parts.assert_all_ran(report)

    monkeypatch.setattr(parts, "turn", interleaved)
    assert_close(model(sample()), plain(sample()))
    assert "interleaved" in npu_tts.optimize(plain).skipped[0].reason


def test_rope_as_a_method_of_one_tensor():
    class Rotary(nn.Module):
        def forward(self, x, cos, sin):
            return parts.turn(x, x, cos[:, None], sin[:, None])[0]

    model, arguments = Rotary(), (sample(2, 5, 3, 64), sample(5, 64).cos(), sample(5, 64).sin())
    report, plain = optimized_beside(model)
    assert_close(model(*arguments), plain(*arguments))
    parts.assert_all_ran(report)


@pytest.mark.parametrize("options", [{"is_causal": True}, {"dropout_p": 0.5}, {"attn_mask": sample(2, 4, 1, WIDTH)}])
def test_attention_with_options_that_the_operator_lacks(options):
    model = parts.shaken(Attention(**options))
    report, plain = optimized_beside(model)
    results = []
    for each in (model, plain):
        torch.manual_seed(0)
        results.append(each(sample()))
    assert_close(*results)
    assert all(change.fallbacks for change in report.changed if change.operator == "attention")


def test_the_example_catches_what_samples_cannot():
    odd = RMSNorm(lambda x, w: rms(x) * w * (2 if x.shape[1] == WIDTH else 1))
    model = nn.Sequential(odd, RMSNorm(), Counting(), nn.BatchNorm1d(WIDTH), nn.Dropout())
    state = torch.get_rng_state()
    report = npu_tts.optimize(model, sample())
    assert [change.path for change in report.changed] == ["1"]
    assert npu_tts.porting.Skip("0", "rms_norm", "it differs on the example") in report.skipped
    assert torch.equal(torch.get_rng_state(), state)
    assert not model[2].seen and not model[3].running_mean.any() and model[3].num_batches_tracked == 0


def test_bad_arguments_change_nothing():
    model = RMSNorm()
    with pytest.raises(npu_tts.InputError, match="fails on the example"):
        npu_tts.optimize(model, {"y": sample()})
    assert "forward" not in vars(model)
    with pytest.raises(npu_tts.InputError, match=r"Pass its `\.model`"):
        npu_tts.optimize(SimpleNamespace(model=model))
