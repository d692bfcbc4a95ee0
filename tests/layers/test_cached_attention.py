"""The layers that write and read a cache, with their fused kernels and without."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from npu_tts.dryrun import counting
from npu_tts.graph import Buckets
from npu_tts.layers.flow_cache import CachedAttention, FlowTables, FlowView
from npu_tts.layers.kv_cache import PagedCache
from npu_tts.layers.linear import Linear
from npu_tts.layers.transformer import Rotary, Stack, StackShape
from npu_tts.models.random_weights import normal
from npu_tts.ops import PAGE
from npu_tts.ops.compare import distance
from npu_tts.platform.host import in_dry_run

pytestmark = pytest.mark.device
MOST_ERROR = 4  # in tolerances, between two rounded runs of several operators


def counted():
    return counting() if in_dry_run() else nullcontext()


def test_a_stack_with_grouped_heads_and_biases(target):
    shape = StackShape(2, 64, 64, 6, 2, 64, 1e-6, 1e4, biased=("self_attn.q", "self_attn.k", "self_attn.v"))
    weights = {
        name: normal(name, size, 0) / size[-1] ** (0.5 * (len(size) > 1)) for name, size in shape.tensors("").items()
    }
    buckets = Buckets.plan(8, 2 * PAGE, 1, 0)

    def run(target):
        stack, cache = Stack(target, shape, weights.get, "", "test"), PagedCache(target, shape, buckets)
        rotary, results = Rotary(target, shape, 2 * PAGE), []
        for slots, start, tokens in (([3, 1], 0, 5), ([1, 3], 5, 1), ([3], 6, 1)):
            x = target.put(normal(f"x{start}", (len(slots), tokens, 64), 0))
            positions = target.put(torch.arange(start, start + tokens).repeat(len(slots), 1))
            arguments = rotary(positions), cache.layers, cache.view(target.put(torch.tensor(slots)), positions, PAGE)
            with counted() as ran:
                results.append(stack(x, *arguments))
        return results, ran

    (got, ran), (want, _) = run(target), run(replace(target, fused=False))
    assert distance(got, want) < MOST_ERROR
    if ran and target.hardware == "310P":
        assert (ran["aclnnScatterNdUpdate"], ran.get("aclnnInplaceCopy", 0)) == (shape.layers, 0)


def test_a_flow_s_attention(target):
    def run(target):
        out = Linear(target, "test", normal("out", (32, 128), 0) / 11)
        attend = CachedAttention(target, FlowTables(target, [128] * 2, 5), 2, normal("qkv", (3, 128, 32), 0) / 6, out)
        pages, results = torch.tensor([[3, 1], [2, 4]]), []
        for frames in (torch.arange(120), torch.arange(120, 140)):
            cells = pages[:, frames // PAGE] * PAGE + frames % PAGE
            hidden = (torch.arange(2 * PAGE) >= (frames[:, None] // 10 + 1) * 10).repeat(2, 1, 1, 1)
            view = FlowView.of(*map(target.put, (pages.int(), cells, hidden)))
            x = target.put(normal(f"x{len(frames)}", (2, len(frames), 32), 0))
            with counted() as ran:
                results.append(attend(x, view))
        return results, ran

    (got, ran), (want, _) = run(target), run(replace(target, fused=False))
    assert distance(got, want) < MOST_ERROR
    if ran and target.hardware == "310P":
        assert (ran["aclnnScatterNdUpdate"], ran["aclnnIndexSelect"]) == (1, 1)
