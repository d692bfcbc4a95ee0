"""The whole model on its fused operators against its references, in half precision, on teacher-forced steps."""

import functools

import numpy as np
import pytest
import torch

import npu_tts
from npu_tts.dryrun import counting
from npu_tts.models.voxcpm.flow import Flow
from npu_tts.platform.host import in_dry_run
from tests.models.qwen3_tts.test_fused_steps import STEP_ERROR, TEXTS, kernels
from tests.support import load_with_one_bucket

pytestmark = [pytest.mark.device, pytest.mark.skipif(not in_dry_run(), reason="needs the dry run's kernel counts")]


@functools.cache
def forced_run(folder, **options):
    """What each step works out before its two choices, the patch and the quantised state, and the kernels that ran.

    Both choices are forced, so that a last bit that tips one does not carry into the next step.
    """
    model = load_with_one_bucket(folder, batch_size=4, max_length=256, chunk_frames=4, graphs=False, **options)
    seen, generator, solve = [], torch.Generator().manual_seed(0), Flow.__call__

    def forced(tensor, values):
        seen.append(tensor[: len(TEXTS)].flatten(1).float().cpu())
        return values.to(tensor.dtype).to(tensor.device)

    def patch_for(*args):
        solved = solve(*args)
        return forced(solved, torch.randn(solved.shape, generator=generator))

    def levels_for(x, steps):
        return forced(x, torch.randint(-steps, steps + 1, x.shape, generator=generator))

    with pytest.MonkeyPatch.context() as patch, counting() as ran:
        patch.setattr(Flow, "__call__", patch_for)
        patch.setattr("npu_tts.models.voxcpm.model.quantise", levels_for)
        model.speak_many(TEXTS, max_frames=4, seed=1)
    return [row for step in seen for row in step], set(ran)


@pytest.mark.parametrize(("name", "triton"), [("voxcpm-1.5", True), ("voxcpm2", True), ("voxcpm2", False)])
def test_fused_operators_follow_the_references(checkpoint, target, name, triton):
    folder = checkpoint(name, frames=0)  # a checkpoint's timer amplifies rounding when it runs out
    (rows, ran), (plain, plain_ran) = forced_run(folder, triton=triton), forced_run(folder, fused=False)
    assert kernels(target, triton) <= ran
    assert kernels(target, triton) & plain_ran <= {"aclnnAddcmul"}, "version 2's VAE has one of its own"
    errors = [(row - want).norm() / want.norm() for row, want in zip(rows, plain, strict=True)]
    assert len(errors) == (1 + 2 * 4) * len(TEXTS)
    assert 0 < max(errors) < STEP_ERROR[target.dtype]


def test_fused_replay_equals_fused_eager(checkpoint):
    graphed = npu_tts.load(checkpoint("voxcpm2"), batch_size=4, max_length=256, chunk_frames=4)
    eager = npu_tts.load(checkpoint("voxcpm2"), batch_size=1, max_length=256, chunk_frames=4, graphs=False)
    for text, speech in zip(TEXTS, graphed.speak_many(TEXTS, seed=5, max_frames=6), strict=True):
        np.testing.assert_array_equal(speech.latents, eager.speak(text, seed=5, max_frames=6).latents)
