"""The whole model on its fused forms against its references, in half precision, on teacher-forced steps."""

import numpy as np
import pytest
import torch

import npu_tts
from npu_tts.dryrun import counting
from npu_tts.models.voxcpm.flow import Flow
from npu_tts.platform.host import in_dry_run
from tests.models.qwen3_tts.test_fused_steps import KERNELS, STEP_ERROR, TEXTS

pytestmark = [pytest.mark.device, pytest.mark.skipif(not in_dry_run(), reason="needs the dry run's kernel counts")]


def forced_run(model, monkeypatch):
    """Every row's solved patches and the kernels that ran, with other patches dictated in their place."""
    solved, dictation, solve = [], torch.Generator().manual_seed(0), Flow.__call__

    def dictate(*args):
        patch = solve(*args)
        solved.append(patch[: len(TEXTS)].flatten(1).float().cpu())
        return torch.randn(patch.shape, generator=dictation).to(patch.dtype).to(patch.device)

    with monkeypatch.context() as patch, counting() as ran:
        patch.setattr(Flow, "__call__", dictate)
        model.speak_many(TEXTS, max_frames=4, seed=1)
    return torch.cat(solved), set(ran)


@pytest.mark.parametrize("name", ["voxcpm-1.5", "voxcpm2"])
def test_fused_forms_follow_the_references(checkpoint, target, monkeypatch, name):
    options = {"batch_size": 4, "max_length": 256, "graphs": False}
    models = [npu_tts.load(checkpoint(name), fused=fused, **options) for fused in (True, False)]
    (patches, ran), (plain, plain_ran) = (forced_run(model, monkeypatch) for model in models)
    assert KERNELS[target.hardware] <= ran
    assert KERNELS[target.hardware] & plain_ran <= {"aclnnAddcmul"}, "version 2's VAE has one of its own"
    assert len(patches) == 4 * len(TEXTS)
    assert 0 < ((patches - plain).norm(dim=1) / plain.norm(dim=1)).max() < STEP_ERROR[target.dtype]


def test_fused_replay_equals_fused_eager(checkpoint):
    graphed = npu_tts.load(checkpoint("voxcpm2"), batch_size=4, max_length=256)
    eager = npu_tts.load(checkpoint("voxcpm2"), batch_size=1, max_length=256, graphs=False)
    for text, speech in zip(TEXTS, graphed.speak_many(TEXTS, seed=5, max_frames=6), strict=True):
        np.testing.assert_array_equal(speech.latents, eager.speak(text, seed=5, max_frames=6).latents)
