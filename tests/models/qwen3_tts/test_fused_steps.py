"""The whole model on its fused operators against its references, in half precision, on teacher-forced steps."""

import functools

import numpy as np
import pytest
import torch

import npu_tts
from npu_tts.dryrun import counting
from npu_tts.layers.sampler import Sampler
from npu_tts.platform.host import in_dry_run
from tests.support import load_with_one_bucket

pytestmark = [pytest.mark.device, pytest.mark.skipif(not in_dry_run(), reason="needs the dry run's kernel counts")]

FRAMES, TEXTS = 4, ["Hello there", "A second, longer text", "三"]
STEP_ERROR = {torch.bfloat16: 0.04, torch.float16: 0.005}  # relative RMS: ten units of the dtype's rounding
SHARED = {"aclnnRmsNorm", "aclnnAddRmsNorm", "aclnnSwiGlu"}
VENDORS = SHARED | {"aclnnApplyRotaryPosEmbV2"}


def kernels(target, triton):
    """Some that a fused model must run."""
    if target.hardware == "310P":
        return VENDORS | {"aclnnScatterNdUpdate", "aclnnIncreFlashAttentionV4"}
    return {"aclnnFusedInferAttentionScoreV3"} | (
        SHARED | {"triton"} if triton else VENDORS | {"aclnnScatterPaKvCache"}
    )


@functools.cache
def forced_run(folder, **options):
    """Every row's logits at every pick, its audio, and the kernels that ran, with the codes forced."""
    model = load_with_one_bucket(folder, batch_size=4, max_length=256, chunk_frames=FRAMES, graphs=False, **options)
    logits, generator = [], torch.Generator().manual_seed(0)

    def force(self, scores, *rest):
        logits.append(scores[: len(TEXTS), :2048].float().cpu())
        return torch.randint(2048, (len(scores),), generator=generator).to(scores.device)

    with pytest.MonkeyPatch.context() as patch, counting() as ran:
        patch.setattr(Sampler, "__call__", force)
        speeches = model.speak_many(TEXTS, max_frames=FRAMES, greedy=True)
    return torch.cat(logits), np.stack([speech.audio for speech in speeches]), set(ran)


@pytest.mark.parametrize("triton", [True, False])
def test_fused_operators_follow_the_references(checkpoint, target, triton):
    logits, audio, ran = forced_run(checkpoint("customvoice-1b7"), triton=triton)
    plain_logits, plain_audio, plain_ran = forced_run(checkpoint("customvoice-1b7"), fused=False)
    assert kernels(target, triton) <= ran
    assert ("triton" in ran) == (triton and target.hardware != "310P")
    assert not kernels(target, triton) & plain_ran
    assert len(logits) == FRAMES * 16 * len(TEXTS)
    errors = (logits - plain_logits).norm(dim=1) / plain_logits.norm(dim=1)
    assert 0 < errors.max() < STEP_ERROR[target.dtype]
    assert np.linalg.norm(audio - plain_audio) / np.linalg.norm(plain_audio) < 2 * STEP_ERROR[target.dtype]


@pytest.fixture(scope="module")
def graphed(checkpoint, target):
    return npu_tts.load(checkpoint(), batch_size=4, max_length=512)


def test_fused_replay_equals_fused_eager(checkpoint, graphed):
    """The stand-in's sums do not depend on the batch, so here even a half-precision free run repeats exactly."""
    eager = npu_tts.load(checkpoint(), batch_size=1, max_length=512, graphs=False)
    texts = [*TEXTS[:2], "abcdefgh" * 30]  # the last crosses from one length bucket into the next
    for text, speech in zip(texts, graphed.speak_many(texts, seed=5, max_frames=10), strict=True):
        np.testing.assert_array_equal(speech.audio, np.concatenate(list(eager.stream(text, seed=5, max_frames=10))))


def test_what_stays_plain_or_eager(graphed, target):
    """docs/qwen3-tts.md lists these."""
    engine = graphed.engine
    plain = {(choice.operator, choice.site) for choice in engine.target.choices if choice.implementation == "reference"}
    eager = {grant.name for grant in engine.pool.grants if not grant.graphs}
    if target.hardware == "310P":
        several = {("attention", f"{site} (several tokens)") for site in ("talker", "predictor")}
        samplers = {("sampling", site) for site in ("talker", "predictor")}
        codec = {(operator, "codec") for operator in ("embedding_sum", "conv_input", "depthwise_conv")}
        assert plain == several | samplers | codec | {("embedding_sum", "talker")}
        assert "one query per row" in engine.describe()
    else:
        assert not plain
    assert not eager
    steps = engine._decoder._graphs
    tapes = [
        each._graph.dry_run_tape for graphed in (steps._frame, steps._vocode) for each in graphed._buckets.values()
    ]
    assert "ai_cpu" not in {kernel.work.kind for tape in tapes for kernel in tape.kernels}
