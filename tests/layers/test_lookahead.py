"""Convolutions that look both ways, with forks and joins, against PyTorch's on the whole signal."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from npu_tts.layers.lookahead import Timeline
from npu_tts.layers.matmul_convs import MatmulTimeline
from npu_tts.layers.streaming import StreamState, chain
from npu_tts.ops import Target

SLOTS, LENGTHS, STEPS = [2, 0], (9, 17), 32
BRANCHES = ((3, 1), (7, 3), (5, 2))  # kernel and dilation. The latest is neither the first nor the last


@pytest.fixture(scope="module")
def weights():
    draw = torch.Generator().manual_seed(0)
    shapes = {"up": (4, 8, 8), **{kernel: (8, 8, kernel) for kernel, _ in BRANCHES}}
    return {
        name: (torch.randn(shape, generator=draw) / 4, torch.randn(8, generator=draw)) for name, shape in shapes.items()
    }


def whole(weights, x):
    x = F.conv_transpose1d(F.leaky_relu(x, 0.1), *weights["up"], stride=4, padding=2)
    return sum(x + F.conv1d(F.leaky_relu(x, 0.1), *weights[k], dilation=d, padding="same") for k, d in BRANCHES)


def channels_first(state, weights):
    timeline, put = Timeline(state), state.target.put

    def conv(kernel, dilation):
        pad, given = timeline.padding(8, kernel // 2 * dilation), [*map(put, weights[kernel])]
        return lambda x, now: F.conv1d(F.leaky_relu(pad(x, now), 0.1), *given, dilation=dilation)

    def residual(kernel, dilation):
        return lambda: timeline.fork(8, chain, lambda: conv(kernel, dilation))

    up = timeline.upsample(*weights["up"], 4)
    layers = chain(up, timeline.fork(8, *(residual(*branch) for branch in BRANCHES)), timeline.close(8))
    return timeline, lambda x, now: layers(F.leaky_relu(x, 0.1), now)


def channels_last(state, weights):
    timeline = MatmulTimeline(state, "test")

    def residual(kernel, dilation):
        branch = timeline.branch(*weights[kernel], dilation, 0.1, lag=kernel // 2 * dilation)
        return lambda x, now: torch.add(*branch(x, now))

    up = timeline.upsample(*weights["up"], 4, 0.1)
    layers = chain(up, timeline.fork(8, *(lambda b=b: residual(*b) for b in BRANCHES)), timeline.close(8, multiple=2))
    return timeline, lambda x, now: timeline.run(layers, x.mT, now).mT


@pytest.mark.device
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("build", "lookahead"), [(channels_first, 3), (channels_last, 4)])
@torch.inference_mode()
def test_a_stream_through_a_fork_equals_the_whole(target, weights, build, lookahead, fused):
    """The rows end at different steps, with noise after their ends, in chunks shorter and longer than a history."""
    target = replace(target, dtype=torch.float32, fused=fused, choices=[])
    timeline, run = build(StreamState(target, 3), weights)
    x = torch.randn(2, 4, STEPS, generator=torch.Generator().manual_seed(1))
    sounding, slots = (torch.arange(STEPS) < torch.tensor(LENGTHS)[:, None]).float(), target.put(torch.tensor(SLOTS))
    chunks = zip(*(each.split([1, 2, 8, 1, 20], -1) for each in (x, sounding)), strict=True)
    got = torch.cat([run(target.put(part), timeline.moment(slots, target.put(on))).cpu() for part, on in chunks], 2)
    assert timeline.lookahead == lookahead
    for row, length in enumerate(LENGTHS):
        want = whole(weights, x[row : row + 1, :, :length])[0]
        tolerance = 1e-4 if target.device.type == "cpu" else 2e-2  # a card's float32 convolutions keep 10 bits
        torch.testing.assert_close(got[row, :, 4 * lookahead :][:, : 4 * length], want, atol=tolerance, rtol=0)


def test_branches_must_end_at_one_rate(weights):
    timeline = Timeline(StreamState(Target(torch.device("cpu"), torch.float32, "cpu"), 1))
    with pytest.raises(ValueError, match="one rate"):
        timeline.fork(8, chain, lambda: timeline.upsample(*weights["up"], 4))
