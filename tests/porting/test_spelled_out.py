"""Attention and residual LayerNorms that a method spells out. `test_dry_run.py` runs these on torch 2.10 too."""

import copy
import importlib
import math
import pickle
import traceback

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import npu_tts
from npu_tts.errors import NpuTtsError
from npu_tts.porting import restore, spelled_attention
from tests.porting import spelled
from tests.porting.parts import WIDTH, assert_all_ran, assert_close, optimized_beside, sample, shaken, swapped
from tests.porting.spelled import HIDDEN, additive, heads

pytestmark = pytest.mark.usefixtures("no_grad")


class Calls(TorchDispatchMode):
    def __init__(self, function, *args, **kwargs):
        super().__init__()
        self.names = []
        with self:
            self.result = function(*args, **kwargs)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


def fallbacks(report):
    return " ".join(why for change in report.changed for why in change.fallbacks)


@pytest.mark.parametrize(
    ("kind", "mask"),
    [
        (spelled.Signs, None),
        (spelled.Signs, additive()),
        (spelled.OneLine, None),
        (spelled.InPlace, HIDDEN),
        (spelled.InPlace, HIDDEN[1, 0, 0]),
        (spelled.InPlace, additive(value=torch.finfo(torch.float32).min)),
        (spelled.InPlace, sample(3, 5, 5) > 1),
        (spelled.Rows, HIDDEN),
    ],
)
def test_attention_becomes_one_call(kind, mask):
    report, plain = optimized_beside(model := kind().eval())
    calls = Calls(model, *heads(), mask)
    assert_close(calls.result, plain(*heads(), mask))
    assert "_softmax" not in calls.names and "bmm" not in calls.names
    assert_all_ran(report)


@pytest.mark.parametrize(
    "way",
    [
        *("soft cap", "far clamp", "negative scale", "finite fill", "scale after the mask", "write to the keys"),
        *("write to the values", "write through a view", "view that mixes rows", "counter", "method"),
        *("scores used later", "softmax over queries", "mask after the softmax", "scale after the softmax"),
    ],
)
def test_what_is_nearly_attention_gives_exactly_the_models_own_result(way):
    report, plain = optimized_beside(model := spelled.Odd(way))
    assert torch.equal(model(*heads()), plain(*heads()))
    assert fallbacks(report)
    model.way = plain.way = "none"
    assert "_softmax" not in Calls(model, *heads()).names


@pytest.mark.parametrize(
    ("mask", "reason"),
    [
        (additive(value=-4.0), "other values than 0 and minus infinity"),
        (additive(value=math.nan), "other values than 0 and minus infinity"),
        (sample(3, 5, 5), "other values than 0 and minus infinity"),
        (additive(torch.ones(5, dtype=torch.bool)), "hides every key"),
        (additive(torch.arange(5) < 2), "hides every key"),  # only together with the causal mask
    ],
)
def test_a_mask_that_does_more_than_hide_some_keys(mask, reason):
    report, plain = optimized_beside(model := spelled.Signs().eval())
    torch.testing.assert_close(model(*heads(), mask), plain(*heads(), mask), rtol=0, atol=0, equal_nan=True)
    assert reason in fallbacks(report)


def test_dropout_hooks_autocast_and_gradients_run_the_models_own_code():
    report, plain = optimized_beside(model := spelled.Signs())

    def results(each):
        torch.manual_seed(0)
        q, k, v = (x.clone() for x in heads())
        found = [each.train()(q, k, v)]
        with torch.autocast("cpu"):
            found.append(each.eval()(q, k, v))
        with torch.enable_grad():
            found += torch.autograd.grad(each(q.requires_grad_(), k, v).square().sum(), q)
        each.softmax.register_forward_hook(lambda module, given, weights: found.append(weights))
        return [each(q, k, v), *found]

    torch.testing.assert_close(results(model), results(plain), rtol=0, atol=0)
    assert len(report.changed[0].fallbacks) == 4


def test_weights_that_were_not_asked_for_are_computed_only_if_they_are_used():
    report, plain = optimized_beside(model := spelled.Returning())
    q, k, v = (x.clone() for x in heads())
    want = plain(q, k, v)
    torch.testing.assert_close(model(q, k, v, True), want, rtol=0, atol=0)
    first, second = Calls(model, q, k, v), model(q, k, v)
    assert "_softmax" not in first.names
    assert_close(first.result[0], want[0])
    assert_close(first.result[1], want[1])
    assert type(model(q, k, v)[1]) is torch.Tensor, "it has learnt that they are used"
    k.zero_()
    with pytest.raises(NpuTtsError, match="have changed since"):
        second[1].sum()
    assert len(npu_tts.optimize(model).skipped) == 1
    model.register_forward_hook(lambda *call: None)
    assert type(model(q, k, v)[1]) is torch.Tensor
    report.undo()
    assert "forward" not in vars(model)


def test_the_example_takes_back_attention_that_differs(monkeypatch):
    assert swapped(npu_tts.optimize(spelled.OneLine(), heads())) == {"attention"}
    monkeypatch.setattr(spelled_attention, "_sdpa", lambda q, k, v, mask, scale: v)
    assert npu_tts.optimize(spelled.OneLine(), heads()).skipped[0].reason == "it differs on the example"


def by_hand(x, gain, bias):
    x = x - x.mean(-1, keepdim=True)
    return x / (x.pow(2).mean(-1, keepdim=True) + 1e-3).sqrt() * gain + bias


@pytest.mark.parametrize(
    "norm",
    [
        nn.LayerNorm(WIDTH, 1e-2),
        nn.LayerNorm(WIDTH, bias=False),
        nn.LayerNorm(WIDTH, elementwise_affine=False),
        spelled.LayerNorm(by_hand),
    ],
)
def test_a_sum_and_its_norm_become_one_call(norm, monkeypatch):
    report, plain = optimized_beside(model := shaken(spelled.Block(norm)))
    assert_close(model(sample()), plain(sample()))
    model.load_state_dict(shaken(plain, 1).state_dict())
    assert_close(model(sample()), plain(sample()))
    assert_all_ran(report)
    called = []
    monkeypatch.setattr(nn.Module, "__call__", lambda module, *args: called.append(module) or module.forward(*args))
    model(sample())
    assert called.count(norm) == 1


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        (lambda x, gain, bias: by_hand(x, 1 + gain, bias), "differs"),
        (lambda x, gain, bias: by_hand(x.mT, 1, 0).mT * gain + bias, "differs"),
        (lambda x, gain, bias: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-3).sqrt() * gain + bias, "diff"),
        (lambda x, gain, bias: F.layer_norm(x.clamp(-1e9, 1e9), (WIDTH,), gain, bias), "clamp"),
    ],
)
def test_what_is_nearly_a_layer_norm_is_left_alone(formula, reason):
    report = npu_tts.optimize(spelled.Block(spelled.LayerNorm(formula)))
    assert not report.changed and reason in report.skipped[0].reason


def test_other_sums_a_changed_norm_and_a_hook_are_noticed():
    _, plain = optimized_beside(model := shaken(spelled.Block()))
    for extra in (None, 2, sample(WIDTH), sample().half()):
        assert_close(model(sample(), extra), plain(sample(), extra))
    for change in (
        lambda each: setattr(each.norm, "eps", 0.5),
        lambda each: each.norm.register_forward_hook(lambda module, given, result: result + given[0]),
        lambda each: setattr(each, "norm", nn.RMSNorm(WIDTH)),
    ):
        change(model), change(plain)
        assert_close(model(sample()), plain(sample()))


def test_both_in_one_method_through_copies_and_undo():
    report, plain = optimized_beside(model := shaken(spelled.Layer()))
    want, code = plain(sample()), spelled.Layer.forward.__code__
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(each(sample()), want)
        assert [bool(swap.implementations) for swap in each.forward.swaps] == [True, True]
    restore(each)
    report.undo()
    assert torch.equal(model(sample()), want) and torch.equal(each(sample()), want)
    assert vars(model).keys() == vars(plain).keys() and spelled.Layer.forward.__code__ is code


@pytest.mark.heavy
def test_tracing_sees_the_models_own_code():
    _, plain = optimized_beside(model := shaken(spelled.Layer()))
    assert torch.equal(torch.jit.trace(model, sample(), check_trace=False)(sample()), plain(sample()))
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(sample()), plain(sample()))


def test_an_error_names_the_models_own_line():
    npu_tts.optimize(model := spelled.InPlace())
    with pytest.raises(RuntimeError, match="must match") as caught:
        model(*heads(), torch.zeros(7))
    assert "x += mask" in [frame.line for frame in traceback.extract_tb(caught.tb)]


def test_source_that_is_not_the_running_code_is_not_used(tmp_path, monkeypatch):
    source = (
        "from torch import nn\nclass Attention(nn.Module):\n def forward(self, x): return (x @ x * 2).softmax(-1) @ x"
    )
    (tmp_path / "edited_later.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    model = importlib.import_module("edited_later").Attention()
    (tmp_path / "edited_later.py").write_text(source.replace("* 2", "* 3"))
    report = npu_tts.optimize(model)
    assert not report.changed and "is not the code that runs" in report.skipped[0].reason


def test_the_host_keeps_its_fft():
    report, plain = optimized_beside(model := spelled.Vocoder(buffer=True))
    assert torch.equal(model(sample(2, 40)), plain(sample(2, 40)))
    assert [change.fallbacks for change in report.changed] == [["the FFT is faster on cpu"]] * 2
