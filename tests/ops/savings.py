"""Run under the dry run: prints the device kernels of each Triton kernel, and of the code that it replaces."""

import json
from dataclasses import replace

import torch
from torch.utils._pytree import tree_map_only

from kernels.cases import cases
from npu_tts.dryrun import counting
from npu_tts.engine.device import open_target
from npu_tts.options import Options


def kernels(target, operator, call):
    sizes = {key: value for key, value in vars(call).items() if key != "hardware"}
    args = tree_map_only(torch.Tensor, lambda tensor: tensor.to(target.device), operator.calls(call)[0])
    kernel = target.choose(operator, "", **sizes)
    kernel(*args)  # this may fill a table
    with counting() as counts:
        kernel(*args)
    return counts["device_kernels"]


with torch.inference_mode():
    target = open_target(Options.of())
    rows = [
        (operator.name, kernels(target, operator, call), kernels(replace(target, triton="off"), operator, call))
        for operator, _, name, call in cases(target.hardware, ["bfloat16"])
        if name != "largest"
    ]
print(json.dumps(rows))
