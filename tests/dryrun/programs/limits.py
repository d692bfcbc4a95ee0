"""Prints which calls were refused, each with its message. A call is refused on the chips that its comment names."""

import json
import sys

import torch
import torch.nn.functional as F

x = torch.randn(4, 8)
f, b, d, i, z = (
    x.to(dtype).npu() for dtype in (torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.cfloat)
)
rows, wave, window = torch.tensor([0, 1]).npu(), torch.randn(1, 800).npu(), torch.hann_window(400).npu()

CALLS = (
    lambda: f.bfloat16(),  # 310P
    lambda: b.float(),  # 310P
    lambda: b + b,  # 310P
    lambda: F.linear(b, b),  # 310P
    lambda: F.embedding(rows, b),  # 310P
    lambda: F.conv1d(b[None], b[None]),  # 310P
    lambda: torch.zeros(3, dtype=torch.bfloat16, device="npu"),  # 310P
    lambda: torch.autocast("npu", torch.float16)(F.linear)(f, f),
    lambda: x.bfloat16().to("npu", torch.float16) + 1,
    lambda: b.T.contiguous().cpu(),
    lambda: z @ z.T,  # 910B3 950 310P
    lambda: z.tanh_(),  # 910B3 950 310P
    lambda: z.norm(),  # 910B3 950 310P
    lambda: z.clone().index_put_((rows,), z[:2]),  # 910B3 950 310P
    lambda: torch.randn_like(z),  # 910B3 950 310P
    lambda: z[rows],  # 910B3 310P
    lambda: z.roll(1),  # 910B3 310P
    lambda: z.abs(),  # 310P
    lambda: (z[:, 1:3] * 2).exp().sum(),
    lambda: torch.view_as_real(z).square().sum(-1).sqrt(),
    lambda: torch.fft.irfft(torch.fft.rfft(wave)),
    lambda: torch.polar(f.half(), f.half()),  # 910B3 950 310P
    lambda: torch.polar(f, f),
    lambda: d @ d.T,  # 910B3 950 310P
    lambda: d + 1,
    lambda: i @ i.T,  # 910B3 950 310P
    lambda: i.softmax(0, dtype=torch.float32),
    lambda: torch.stft(wave, 400, window=window, return_complex=True),  # 950
    lambda: f.index_fill(0, rows, 1),  # 310P
    lambda: f.masked_fill(f > 0, 1),
)
refused = {}
for call in CALLS:
    try:
        call()
    except RuntimeError as error:
        refused[call.__code__.co_firstlineno] = str(error)
json.dump(refused, sys.stdout)
