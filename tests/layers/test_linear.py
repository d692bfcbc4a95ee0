"""int8 and NZ weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import npu_tts
from npu_tts.dryrun import counting
from npu_tts.layers.linear import Linear
from npu_tts.layers.sampler import Sampler
from npu_tts.ops.contract import FLOATS
from npu_tts.ops.int8_linear import quantise
from npu_tts.platform.host import in_dry_run

needs_dry_run = pytest.mark.skipif(not in_dry_run(), reason="needs the dry run's kernel counts")


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_no_weight_moves_by_more_than_half_a_step(dtype):
    weight = seeded(6, 500) * torch.tensor([0, 0.01, 0.1, 1, 30, 1e3])[:, None]
    whole, scale = quantise(weight, dtype)
    assert whole.abs().amax(1).tolist() == [0, *[127] * 5]
    assert ((whole * scale.float()[:, None] - weight).abs() <= 0.501 * scale.float()[:, None]).all()


@pytest.mark.device
def test_int8_is_only_for_weights_that_are_reread(target):
    target, weight, x = replace(target, int8=True, choices=[]), 0.05 * seeded(96, 256), seeded(2, 3, 256)
    small, whole = (Linear(target, "here", weight, reread) for reread in (True, False))
    assert (small.nbytes, whole.nbytes) == (96 * (256 + target.dtype.itemsize), 96 * 256 * target.dtype.itemsize)
    want = x @ weight.T
    assert 0.004 < (small(target.put(x)).cpu() - want).norm() / want.norm() < 0.01


@needs_dry_run
@pytest.mark.device
@pytest.mark.parametrize("nz", [None, True, False])
def test_nz_weights_are_captured_beside_convolutions(checkpoint, target, nz):
    options, tiled = (
        {"batch_size": 1, "max_length": 256, "chunk_frames": 1},
        nz or (nz is None and target.hardware == "310P"),
    )
    model = npu_tts.load(checkpoint("voxcpm-0.5b"), nz=nz, **options)
    with counting() as ran:
        model.speak("Hello", max_frames=2)
    assert ran["replays"] >= 4
    assert not ran["legacy_kernel"]
    assert bool(ran["aclnnMatmulWeightNz"]) == tiled
    assert f"weights           {'NZ' if tiled else 'ND: NZ is'}" in model.engine.describe()


@needs_dry_run
@pytest.mark.device
@pytest.mark.parametrize(("name", "passes"), [("customvoice", 3 * 2), ("voxcpm2", 9 * 2)])
def test_int8_costs_no_launch(checkpoint, name, passes):
    """Without Triton, since the kernel `norm_swiglu` takes no int8."""
    counts = []
    for int8 in (False, True):
        model = npu_tts.load(checkpoint(name), batch_size=1, max_length=256, chunk_frames=1, int8=int8, triton=False)
        with counting() as ran:
            model.speak("Hello", seed=1, max_frames=1)
        counts.append((ran["device_kernels"], sum(n for kernel, n in ran.items() if "WeightQuant" in kernel)))
    assert counts[1] == (counts[0][0], 4 * passes)


@pytest.mark.heavy
def test_int8_changes_the_predictors_logits_a_little(on_cpu, monkeypatch):
    """On dictated codes, so that the two runs cannot drift apart."""
    logits = []

    def dictate(self, scores, *rest):
        logits.append(scores)
        return torch.tensor([len(logits) % 16])

    monkeypatch.setattr(Sampler, "__call__", dictate)
    runs = []
    for int8 in (True, False):
        model = on_cpu(batch_size=1, max_length=256, int8=int8)
        logits.clear()
        model.speak("Hello", seed=1, max_frames=1)
        runs.append(logits.copy())
    errors = [((got - want).norm() / want.norm()).item() for got, want in zip(*runs, strict=True)]
    assert errors[0] == 0, "the talker is not quantised"
    assert 1e-3 < min(errors[1:]) <= max(errors) < 0.03


@pytest.mark.heavy
def test_int8_changes_a_patch_a_little(on_cpu):
    """The first, before any rounding of the state can lead the two runs apart."""
    models = [on_cpu("voxcpm2", batch_size=1, max_length=256, int8=int8) for int8 in (True, False)]
    got, want = (model.speak("Hello", seed=1, max_frames=1).latents for model in models)
    assert 1e-4 < np.linalg.norm(got - want) / np.linalg.norm(want) < 0.03
    assert "weights           int8" in models[0].engine.describe()
    small, whole = (model.engine.facts()["weight_bytes"] for model in models)
    assert small["flow solve"] < 0.26 * whole["flow solve"]
    assert small["base LM"] == whole["base LM"]
