"""An optimized model, through all that is done to models."""

import copy
import gc
import inspect
import io
import weakref

import pytest
import safetensors.torch
import torch
from torch import nn

import npu_tts
from npu_tts.porting import restore
from tests.porting import parts
from tests.porting.parts import MLP, WIDTH, RMSNorm, assert_all_ran, assert_close, optimized_beside, sample

pytestmark = pytest.mark.usefixtures("no_grad")
X = sample()


@pytest.fixture
def case():
    """A model that has run since it was optimized, its report, and its plain copy."""
    model = parts.everything()
    report, plain = optimized_beside(model)
    assert_close(model(X), plain(X))
    assert parts.swapped(report) == {"rms_norm", "rope", "attention", "swiglu", "snake", "weight_norm"}
    assert_all_ran(report)
    return model, report, plain


def outline(model):
    holders = [holder for module in model.modules() for holder in (module, *module._forward_pre_hooks.values())]
    return [(sorted(vars(holder)), len(getattr(holder, "_state_dict_hooks", ()))) for holder in holders]


def memory(model):
    return sum({p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in model.parameters()}.values())


def test_it_is_idempotent_and_undone_exactly(case):
    model, report, plain = case
    parameters, before = list(model.parameters()), model(X)
    again = npu_tts.optimize(model)
    assert not again.changed
    assert [skip.reason for skip in again.skipped] == ["it is optimized already"] * len(report.changed)
    assert torch.equal(model(X), before)

    report.undo()
    report.undo()
    assert torch.equal(model(X), plain(X))
    assert outline(model) == outline(plain)
    assert all(
        a is b and a.untyped_storage().nbytes() == a.nbytes for a, b in zip(model.parameters(), parameters, strict=True)
    )
    assert len(npu_tts.optimize(model).changed) == len(report.changed)


def test_other_models_and_classes_are_untouched(case):
    model, _, plain = case
    assert [type(module).__name__ for module in model.modules()] == [
        type(module).__name__ for module in plain.modules()
    ]
    assert inspect.isfunction(parts.turn) and parts.F is torch.nn.functional
    assert all(inspect.isfunction(type(module).forward) for module in model.modules())
    assert inspect.signature(model[1].forward) == inspect.signature(plain[1].forward)


def test_the_state_dict_is_the_same_and_saves(case, tmp_path):
    model, _, plain = case
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    safetensors.torch.save_model(model, tmp_path / "weights")
    safetensors.torch.load_model(parts.shaken(model), tmp_path / "weights")
    assert_close(model(X), plain(X))


@pytest.mark.parametrize("way", ["load", "assign", "data"])
def test_weights_that_are_loaded_later_count(case, way):
    model, report, plain = case
    state = copy.deepcopy(parts.shaken(plain, seed=2).state_dict())
    if way == "data":
        for name, parameter in model.named_parameters():
            parameter.data.copy_(state[name])
    else:
        model.load_state_dict(state, assign=way == "assign")
    assert_close(model(X), plain(X))
    assert_all_ran(report)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 3e-2), (torch.float16, 4e-3)])
def test_a_cast(case, dtype, tolerance):
    model, report, plain = case
    old = weakref.ref(model[2].gate.weight.untyped_storage())
    model.to(dtype)
    assert old() is None
    with torch.inference_mode():
        assert_close(model(X.to(dtype)), plain.to(dtype)(X.to(dtype)), tolerance)
    assert_all_ran(report)
    assert memory(model) == memory(plain)
    with torch.enable_grad():
        model(X.to(dtype)).sum().backward()


def test_a_model_on_the_meta_device_or_made_in_inference_mode():
    plain = parts.shaken(nn.Sequential(RMSNorm(), MLP(), parts.Snake()))
    with torch.inference_mode():
        model = copy.deepcopy(plain).to("meta")
        report = npu_tts.optimize(model)
        model.to_empty(device="cpu")
        for seed in (1, 2):
            model.load_state_dict(parts.shaken(plain, seed).state_dict())
            assert_close(model(X), plain(X))
    assert_all_ran(report)


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_optimized_and_its_own(case, duplicate):
    model, report, plain = case
    if duplicate is pickled:  # torch pickles no parametrization
        del model[-1], plain[-1]
    other = duplicate(model)
    report.undo()
    parts.shaken(model)
    assert_close(other(X), plain(X))
    assert other[2].forward.implementations and not npu_tts.optimize(other).changed
    restore(other)
    assert torch.equal(other(X), plain(X))
    assert outline(other) == outline(plain)


def test_dropping_the_model_frees_its_weights():
    model = parts.everything()[:-1]
    report = npu_tts.optimize(model)
    model(X)
    storages = [weakref.ref(parameter.untyped_storage()) for parameter in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(storage() is not None for storage in storages)
    finally:
        gc.enable()
    report.undo()


def test_gradients_come_from_the_models_own_code(case):
    model, report, plain = case
    with torch.enable_grad():
        for each in (model, plain):
            each.train()(X).square().sum().backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), plain.parameters(), strict=True))
    assert "own code: autograd is recording" in str(report)


def test_dropout_acts_in_training_mode_alone():
    model = MLP(dropout=0.5)
    report, plain = optimized_beside(model)
    assert model.training
    for training in (True, False):
        results = []
        for each in (model, plain):
            torch.manual_seed(0)
            results.append(each.train(training)(X))
        assert_close(*results)
    assert len(report.changed[0].fallbacks) == 1


@pytest.mark.parametrize("place", ["", "gate", "act", "down"])
def test_hooks_are_called_and_not_by_a_probe(place):
    model, calls = MLP(), []
    plain = copy.deepcopy(model)
    for each in (model, plain):
        each.get_submodule(place).register_forward_hook(lambda *call: calls.append(call[0]) or 2 * call[2])
    npu_tts.optimize(model)
    assert not calls
    assert_close(model(X), plain(X))
    assert len(calls) == 2


def test_shared_modules_and_tied_weights():
    norm, first, second = RMSNorm(), MLP(), MLP()
    second.gate.weight = first.gate.weight
    model = parts.shaken(nn.Sequential(norm, first, norm, second))
    report, plain = optimized_beside(model)
    assert [change.path for change in report.changed] == ["0"]
    assert ["tied" in skip.reason for skip in report.skipped] == [True, True]
    assert_close(model(X), plain(X))


def test_weight_norm_can_still_be_removed(case):
    model, _, plain = case
    with torch.enable_grad():
        nn.utils.remove_weight_norm(model[-2])
    assert_close(model(X), plain(X))
    assert model[-1].weight is model[-1].weight


def test_a_large_model_gets_no_second_copy_of_its_weights():
    model = nn.Sequential(*(nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, n)) for n in (4, 300_000)))
    want = model[1](X[0, :1])
    report = npu_tts.optimize(model)
    assert ["one multiplication" in change.detail for change in report.changed] == [False, True]
    assert_close(model[1](X[0, :1]), want)
    assert model[0].weight is model[0].weight and model[1].weight is not model[1].weight


@pytest.mark.heavy
def test_autocast_and_tracing_see_the_models_own_code(case):
    model, _, plain = case
    with torch.autocast("cpu"):
        assert torch.equal(model(X), plain(X))
    assert torch.equal(torch.compile(model[:4], backend="eager", fullgraph=True)(X), plain[:4](X))


def test_the_report_reads_well():
    report = npu_tts.optimize(nn.Sequential(RMSNorm(), RMSNorm(), MLP(lambda g, u: g * u)))
    assert str(report).splitlines() == [
        "Changed 2:",
        "  rms_norm    * (2): times weight, eps 1e-06",
        "                implementation: torch on cpu in float32",
        "Skipped 1:",
        "  swiglu      2: it differs from SwiGLU, with the gate first, on sample input",
    ]
