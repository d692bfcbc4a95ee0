"""The operators that are known to run on the AI CPU. CANN decides that, so without a card we need a table."""

from collections.abc import Collection
from dataclasses import dataclass

import torch

aten = torch.ops.aten


@dataclass(frozen=True)
class Known:
    dtypes: Collection[torch.dtype]  # of the first argument
    fix: str
    source: str


_HUAWEI = "Ascend/msprof-analyze, docs/en/aicpu_operator_replacement_example.md"
_INTEGERS = (torch.int32, torch.int64)
_SORT = Known(
    _INTEGERS,
    "Sort in float32, which is exact up to 2**24.",
    "Ascend/op-plugin, op_plugin/ops/opapi/ArgSortKernelNpuOpApi.cpp",
)
_CUMSUM = Known(
    (*_INTEGERS, torch.bool),  # a sum of bools is taken in int64
    "Sum in float32, which is exact up to 2**24, or keep a running count.",
    "flagos-ai/FlagGems-vllm, pull request 818",
)
_MUL = Known((torch.int16, torch.complex128), "Multiply in int32, float32 or complex64.", _HUAWEI)
_EQ = Known((torch.int16, torch.complex64, torch.complex128), "Compare in int32, or the real parts.", _HUAWEI)
_EQUAL = Known((torch.int16, torch.int64), "Compare in int32, or with (a == b).all().", _HUAWEI)

BY_DTYPE = {
    **dict.fromkeys((aten.sort, aten.argsort), _SORT),
    **dict.fromkeys((aten.cumsum, aten.cumsum_), _CUMSUM),
    **dict.fromkeys((aten.mul, aten.mul_), _MUL),
    aten.eq: _EQ,
    aten.equal: _EQUAL,
}
# torch-npu turns a masked write of one value into masked_fill, which is not among them.
MASKED_WRITE = Known((), "Use torch.where, which also needs no wait for the mask's size.", _HUAWEI)
