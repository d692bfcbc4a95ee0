"""Streamed layers against PyTorch's whole-signal ones."""

import pytest
import torch
import torch.nn.functional as F

from npu_tts.layers.kv_cache import WindowCache
from npu_tts.layers.streaming import CausalConv, CausalUpsample, StreamState
from npu_tts.layers.transformer import StackShape
from npu_tts.ops import Target

CPU = Target(torch.device("cpu"), torch.float32, "cpu")
SLOTS = torch.tensor([2, 0])


@pytest.fixture
def state():
    torch.manual_seed(0)
    return StreamState(CPU, slots=3)


def streamed(layer, x):
    return torch.cat([layer(part, SLOTS) for part in x.split([1, 2, 8, 1, 18], 2)], 2)


@pytest.mark.parametrize(("kernel", "dilation", "groups"), [(1, 1, 1), (3, 1, 1), (7, 9, 1), (7, 1, 4)])
def test_convolution(state, kernel, dilation, groups):
    x, weight, bias = torch.randn(2, 4, 30), torch.randn(8, 4 // groups, kernel), torch.randn(8)
    whole = F.conv1d(F.pad(x, ((kernel - 1) * dilation, 0)), weight, bias, dilation=dilation, groups=groups)
    torch.testing.assert_close(streamed(CausalConv(state, weight, bias, dilation, groups), x), whole)


@pytest.mark.parametrize(("kernel", "stride"), [(2, 2), (10, 5), (9, 3)])
def test_upsampling(state, kernel, stride):
    x, weight, bias = torch.randn(2, 4, 30), torch.randn(4, 6, kernel), torch.randn(6)
    whole = F.conv_transpose1d(x, weight, bias, stride)[:, :, : 30 * stride]
    torch.testing.assert_close(streamed(CausalUpsample(state, weight, bias, stride), x), whole)


def test_a_snapshot_resumes_in_another_slot(state):
    conv, x = CausalConv(state, torch.randn(2, 2, 5), torch.randn(2)), torch.randn(1, 2, 3)
    first, other = torch.tensor([0]), torch.tensor([1])
    fresh = conv(x, first)
    state.restore(other, state.snapshot(first))
    assert torch.equal(conv(x, other), conv(x, first))
    state.restore(other, state.blank())
    assert torch.equal(conv(x, other), fresh)


@pytest.mark.parametrize(("window", "tokens"), [(72, 8), (121, 8), (122, 8), (72, 1)])
def test_the_ring_shows_exactly_the_window(window, tokens):
    cache = WindowCache(CPU, StackShape(1, 8, 8, 1, 1, 8, 1e-6, 1e4), 2, window, tokens, positions=600)
    holds = torch.full((512,), -1)
    for positions in torch.arange(600).split(tokens):
        view = cache.view(torch.tensor([1]), positions[None])
        holds[view.cells] = positions
        row = holds.view(-1, 128)[view.pages[0]].flatten()
        for position, hidden in zip(positions.tolist(), view.hidden[0, 0], strict=True):
            assert sorted(row[~hidden].tolist()) == list(range(max(0, position - window + 1), position + 1))
