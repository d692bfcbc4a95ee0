"""Prints the estimated times of a few blocks, as JSON. tests/dryrun/test_clock.py says what they must be."""

import json

import torch
import torch.nn.functional as F
from torch import nn

import npu_tts
from npu_tts.dryrun import counting
from npu_tts.graph import Graphed

torch.npu.config.allow_internal_format = False
found = {}


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16, device="npu")


def timed(name, run):
    with counting() as counts:
        run()
    found[name] = counts["device_time_us"] | {"kernels": counts["device_kernels"]}


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Linear(1024, 64, bias=False), nn.Linear(1024, 8192, bias=False)

    def forward(self, x):
        self.small(x)
        return self.large(x)  # the costliest line


class Stretch(nn.Module):
    def forward(self, durations):
        for _ in range(30):
            durations = durations.abs()
        return torch.arange(durations.sum(), device="npu")  # a size from data


with torch.inference_mode():
    x, weight = zeros(1, 1024), zeros(2048, 1024)
    timed("matmul", lambda: F.linear(x, weight))
    timed("matmul again", lambda: F.linear(x, weight))
    wave, taps, bias = zeros(1, 96, 400), zeros(96, 96, 7), zeros(96)
    timed("convolution", lambda: F.conv1d(wave, taps, bias))
    floats, integers = (torch.zeros(4096, dtype=dtype, device="npu") for dtype in (torch.float32, torch.int64))
    timed("AI Core", lambda: floats.cumsum(0))
    timed("AI CPU", lambda: integers.cumsum(0))

    start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
    start.record()
    timed("between events", x.exp)
    end.record()
    found["event_ms"] = start.elapsed_time(end)

    pair = Pair().to("npu", torch.bfloat16)
    graph = Graphed(npu_tts.stage("inside")(pair), [(x,)])
    for _ in range(3):
        with npu_tts.stage("replay"):
            timed("replay", lambda: graph.fetch(x))
    with npu_tts.stage("tiny kernels"):
        for _ in range(10):
            x.exp()
    many_rows = zeros(2048, 1024)
    with npu_tts.stage("large kernel"):
        F.linear(many_rows, weight)

    durations = torch.full((4,), 3, device="npu")
    Stretch()(durations)
    position = int(durations.sum())  # an index, which gives no shape
    x[:, position].exp()
    torch.zeros(position)  # a shape on the host
print(json.dumps(found))
