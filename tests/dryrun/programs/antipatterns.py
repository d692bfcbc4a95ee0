"""A comment at the end of a line lists its findings, each a kind and a count. No other line may have any."""

import contextlib
import importlib
import importlib.util
import types

import torch
import torch.nn.functional as F
from torch import nn

with contextlib.suppress(ImportError):
    from flash_attn.flash_attn_interface import flash_attn_func  # noqa: F401  # cuda_import 1
with contextlib.suppress(ImportError):
    importlib.import_module("xformers.ops")  # cuda_import 1
assert not importlib.util.find_spec("apex")

torch.set_grad_enabled(False)
model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(5))).to("npu", torch.float16)
weights = {name: weight.to("npu", torch.float16) for name, weight in enumerate(torch.randn(9, 4))}
x, ids, q = torch.randn(4, 16).half().npu(), torch.arange(8, device="npu"), torch.randn(1, 2, 4, 16).half().npu()
visible, pinned = torch.ones(4, 4, dtype=torch.bool, device="npu"), torch.zeros(4).pin_memory()

for step in range(6):
    y = model(x)
    if y.sum() > 1e9:  # blocking_call 6
        break
    y.cpu()  # blocking_call 6
    torch.tensor([step], device="npu")  # blocking_call 6
    torch.zeros(4).npu()  # blocking_call 6
    torch.npu.synchronize()  # blocking_call 6
    y[y > 0]  # blocking_call 6, not_for_graphs 6
    y.float().softmax(-1).multinomial(1)  # not_for_graphs 6
    str(y)  # blocking_call 6
    pinned.to("npu", non_blocking=True)
    F.scaled_dot_product_attention(q, q, q, visible.half())  # float_mask 6
    F.scaled_dot_product_attention(q, q, q, visible)
for index in range(40):
    ids[index % 8].item()  # blocking_call 40
y[0, 0].item(), y[0, 1].item(), y[0, 2].item(), y.nonzero(), y.float().softmax(-1).multinomial(1)  # not_for_graphs 1

str(y)
with torch.inference_mode():
    F.scaled_dot_product_attention(q, q, q, attn_mask=visible.half())  # float_mask 1
with torch.autocast("npu", torch.float16):
    F.scaled_dot_product_attention(q, q, q, attn_mask=visible.float())  # float_mask 1
torch.i0(y.float())  # cpu_fallback 1
ids.argsort(), ids.cumsum(0)  # ai_cpu 2
ids.float().argsort(), ids.cumsum(0, dtype=torch.float32)
y[y > 0] = y[y > 0] * 2  # ai_cpu 1, not_for_graphs 2
y[y > 0] = 0
y.double()  # float64 1
torch.ones(2, dtype=torch.float64).npu()  # float64 1
torch.ones(2, dtype=torch.float64).to("npu", torch.float32), y.to("cpu", torch.float64), y * torch.ones(()).double()
torch.hann_window(8, device="npu")  # contract_violation 1
torch.hann_window(8, device="npu", dtype=torch.float32)
with contextlib.suppress(RuntimeError):
    torch.ops.npu.npu_rms_norm(y.float(), y[0])  # contract_violation 1
packed = nn.utils.rnn.pack_padded_sequence(torch.ones(3, 2, 4).npu(), [3, 1])
nn.GRU(4, 4).npu()(packed)  # contract_violation 1
nn.LSTM(4, 4).npu()(packed)
deep = nn.LSTM(16, 4, num_layers=2).half().npu()
for _ in range(2):  # torch-npu's own warning comes only once
    deep(x)  # aclop_fallback 2
nn.GRU(16, 4).bfloat16().npu()(x.bfloat16())  # aclop_fallback 1
phase = torch.rand(1, 9, 2400, device="npu")
F.interpolate(phase, scale_factor=1 / 480, mode="linear")  # reported_fault 1
F.interpolate(phase, size=8, mode="linear")  # reported_fault 1
F.interpolate(phase, scale_factor=1 / 50, mode="linear"), F.interpolate(phase[..., :5], size=2400, mode="linear")
F.interpolate(phase, scale_factor=1 / 480, mode="nearest"), (phase[..., 239::480] + phase[..., 240::480]) / 2
heads, table = torch.ones(4, 16, 2, 64, device="npu"), torch.ones(4, 1, 2, 64, device="npu")
torch.ops.npu.npu_rotary_mul(heads, table, table)  # reported_fault 1
torch.ops.npu.npu_rotary_mul(heads[:1], table[:1], table[:1])
torch.ops.npu.npu_rotary_mul(heads.transpose(1, 2).contiguous(), table.view(4, 2, 1, 64), table.view(4, 2, 1, 64))
with torch.utils._python_dispatch._disable_current_modes():
    garbage = y + y
garbage + 1  # unknown_values 1


def capture(function):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        function()
    return graph


for refused in (
    lambda: y.sum().item(),  # not_for_graphs 1
    lambda: y.nonzero(),  # not_for_graphs 1
    lambda: torch.tensor([1], device="npu"),  # not_for_graphs 1
    lambda: torch.npu.synchronize(),  # not_for_graphs 1
):
    with contextlib.suppress(RuntimeError):
        capture(refused)
        raise SystemExit("the capture went through")

position, fixed, scale, rebound, kept = 0, 3, torch.tensor(2.0), x + 1, x + 2
settings, options, keys = types.SimpleNamespace(temperature=0.7), {"gain": 2}, torch.ones(1, 4, 16).half().npu()
attend, query = torch.ops.npu.npu_fused_infer_attention_score, keys[:, :1].clone()


def frame():
    x[position].neg()  # frozen_value 3
    x / settings.temperature  # frozen_value 3
    x * options["gain"]  # frozen_value 3
    x * scale  # frozen_value 3
    rebound.abs()  # frozen_value 3
    attend(query, keys, keys, actual_seq_lengths_kv=[2])  # frozen_value 3
    (kept * fixed).abs()
    for index in range(2):
        model[index](x)


graph = capture(frame)
for _ in range(4):
    graph.replay()
    position, rebound, settings.temperature, options["gain"] = position + 1, x + 3, 0.9, 3
    scale.fill_(3)
    kept.copy_(x)


def decode(length=1):
    graph = capture(lambda: x[:length] + 1)  # frozen_value 2
    for _ in range(3):
        graph.replay()
        length += 1


decode()
buckets = {}
for size in (1, 2, 4):
    with torch.npu.graph(buckets.setdefault(size, torch.npu.NPUGraph())):
        model(x[:size])
for bucket in buckets.values():
    bucket.replay()
    x.cpu()  # blocking_call 3
