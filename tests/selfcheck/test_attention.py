"""Attention that loses keys, or reads hidden ones, is found wherever in a slot that begins."""

import json
import sys

import pytest
import torch

from npu_tts.engine.selfcheck.attention import over_all_keys
from npu_tts.engine.selfcheck.journal import Disagreement
from npu_tts.engine.selfcheck.trials import require
from npu_tts.ops import KV_WRITE, PAGE, CacheView, attention
from npu_tts.ops.compare import try_kernel
from tests.support import ROOT, dry_run

LENGTH = 4096
MASK = "attention:npu_fused_infer_attention_score"


def trial(kernel, tokens, heads=2, kv_heads=1, dtype=torch.bfloat16, interleaved=False):
    keys, values = torch.zeros(2, LENGTH // PAGE, PAGE, kv_heads, 32, dtype=dtype)
    view = CacheView(None, LENGTH, None, torch.arange(LENGTH // PAGE, dtype=torch.int32).flip(0)[None])
    q = torch.zeros(1, tokens, heads, 32, dtype=dtype)
    require(over_all_keys(kernel, q.unflatten(2, (-1, kv_heads)) if interleaved else q, keys, values, view, False))


def misreading(span, hidden):
    def kernel(q, keys, values, view):
        mask = view.hidden.clone()
        mask[..., span] = hidden
        return attention.reference(q.float(), keys, values, view._replace(hidden=mask)).to(q.dtype)

    return kernel


@pytest.mark.parametrize("tokens", [1, 64])
@pytest.mark.parametrize("dropped", [True, False], ids=["dropped", "never hidden"])
@pytest.mark.parametrize("first", [512, 3001, LENGTH - 1])
def test_a_fault_from_any_key_on(tokens, dropped, first):
    with pytest.raises(Disagreement, match=f"over {LENGTH} keys"):
        trial(misreading(slice(first, None), dropped), tokens)


@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 1), (2, 2)])
def test_one_page_lost_in_the_middle(heads, kv_heads):
    with pytest.raises(Disagreement):
        trial(misreading(slice(3072, 3072 + PAGE), True), 1, heads, kv_heads)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("tokens", [1, 16])
def test_a_right_kernel_passes(tokens, dtype):
    for kernel in (attention.native, attention.reference):
        trial(kernel, tokens, 6, 3, dtype)


def test_interleaved_heads_are_tried_alike():
    trial(attention.reference, 1, 6, 3, interleaved=True)
    with pytest.raises(Disagreement):
        trial(misreading(slice(LENGTH - 1, None), True), 1, 6, 3, interleaved=True)


def test_scores_in_half_precision_pass():
    trial(attention.matmuls, 16, 4, 4, torch.float16)


def test_a_full_cache_does_not_hide_one_wrong_write():
    k, v, keys, values = *torch.randn(2, 1, 1, 64).bfloat16(), *torch.randn(2, 256, PAGE, 1, 64).bfloat16()
    args = k, v, keys, values, torch.tensor([30000])
    wrong = try_kernel(KV_WRITE, lambda *args: KV_WRITE.reference(*args[:4], args[4] % 512), args)
    assert wrong.error > 10 * wrong.limit
    assert try_kernel(KV_WRITE, KV_WRITE.reference, args).error == 0


def found_on_a_910b(model, folder, *names):
    dry_run(folder, sys.executable, "-m", "tests.selfcheck.long_keys", model, folder / "found", *names, cwd=ROOT)
    return json.loads((folder / "found").read_text())


@pytest.fixture(scope="module")
def found(checkpoint, tmp_path_factory):
    """The checkpoint has no stop frame, because counting frames would use the attention of its first layer."""
    names = "decode", "prefill replay", "kernels", "refusals"
    return found_on_a_910b(checkpoint(frames=0), tmp_path_factory.mktemp("long"), *names)


@pytest.mark.dryrun
def test_a_models_attention_is_tried_up_to_the_capacity(found):
    assert found["decode"].startswith(MASK)
    assert "over 768 keys, at the shape (1, 1, " in found["decode"]


@pytest.mark.dryrun
def test_graphs_are_replayed_at_late_positions(found):
    assert found["prefill replay"].startswith("graph:prefill replayed")


@pytest.mark.dryrun
def test_pse_shift_costs_two_kernels_a_step_and_the_reference_eight_a_layer(found):
    assert found["kernels"] == [4, 4 + 2, 4 * 9]


@pytest.mark.dryrun
def test_the_stand_in_refuses_a_pse_shift_that_a_card_gets_wrong(found):
    right, *wrong = found["refusals"]
    assert right is None
    for message, rule in zip(wrong, ("like (1, 2, 1, 32)", "like (1, 2, 1, 32)", "dtype", "finite"), strict=True):
        assert rule in message


@pytest.mark.slow
@pytest.mark.parametrize("name", ["customvoice", "voxcpm2", "spark-tts"])
def test_each_family_at_late_positions(checkpoint, tmp_path, name):
    found = found_on_a_910b(checkpoint(name, frames=0), tmp_path, "prefill", "replay", "prefill replay", "pse_shift")
    assert "over 768 keys, at the shape (1, 128, " in found["prefill"]
    assert found["replay"].startswith("graph:frame replayed")
    assert found["prefill replay"].startswith("graph:prefill replayed")
    assert found["pse_shift"] is None
