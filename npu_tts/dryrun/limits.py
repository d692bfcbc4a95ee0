"""The dtypes and chips that CANN's ordinary kernels refuse. torch-npu leaves these checks to CANN.

A limit names the kernel that torch-npu launches, not PyTorch's operator, so it holds however the call was reached.
The stand-in compares each launch with the table, and Python runs only after a refusal.
"""

import ctypes
import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from npu_tts.dryrun import findings, runtime
from npu_tts.dryrun.counters import TOTALS, kernel_names, run_folder
from npu_tts.dryrun.kinds import REAL_STFT
from npu_tts.dryrun.values import leaves, on_device
from npu_tts.dryrun.vendor.registry import ALL_CHIPS, NO_BF16_CHIPS, ContractError

_ACL_DTYPES = {  # aclDataType, in acl_base.h
    "float32": 0,
    "float16": 1,
    "int8": 2,
    "int32": 3,
    "uint8": 4,
    "int16": 6,
    "int64": 9,
    "float64": 11,
    "bool": 12,
    "complex64": 16,
    "complex128": 17,
    "bfloat16": 27,
    "complex32": 33,
}
EVERY_KERNEL = "*"
_COMPLEX = ("complex32", "complex64", "complex128")
_INTEGERS = ("bool", "uint8", "int8", "int16", "int32", "int64")


@dataclass(frozen=True)
class Limit:
    kernels: str  # without "aclnn". Each name covers its Inplace variant too
    dtypes: Collection[str]  # no tensor of the call may have one of these
    fix: str
    chips: Collection[str] = ALL_CHIPS
    source: str = "the kernel's page in CANN's ops-nn, ops-math or ops-cv"

    def covers(self, kernel: str) -> bool:
        name = kernel.removeprefix("aclnn").removeprefix("Inplace")
        return runtime.chip_family in self.chips and (
            self.kernels == EVERY_KERNEL or f" {name} " in f" {self.kernels} "
        )


_PRODUCTS = "Matmul Mm Mv Addmm BatchMatMul Baddbmm"
_NORMS = "LayerNorm FastLayerNorm GroupNorm BatchNorm"
_ACTIVATIONS = "Gelu GeluV2 Silu Mish Elu Celu Prelu Softplus Hardswish LogSigmoidForward"
_POOLS = "AvgPool2d AdaptiveAvgPool2d UpsampleLinear1d"
_REAL_PARTS = "Work on torch.view_as_real of it, or on the host. npu_tts.layers.stft.Stft keeps a spectrum real."
_NO_BF16 = Limit(EVERY_KERNEL, ("bfloat16",), "Cast to float16 on the host, before the upload.", NO_BF16_CHIPS)
# These are the kernels of everyday inference. We do not rely on the pages' lists of chips alone, because they also
# mark a kernel as unsupported if only its source is unpublished. For example, they say that 310P lacks aclnnAdd.
LIMITS = (
    _NO_BF16,
    Limit(
        f"{_PRODUCTS} {_NORMS} {_ACTIVATIONS} {_POOLS} Dot Convolution Tanh Log1p Expm1 Exp2 Asin Acos Atan Sinc "
        "Softmax LogSoftmax LogSumExp Lerp Lerps Norm LinalgVectorNorm Std StdMeanCorrection VarCorrection VarMean "
        "Gather MaskedSelect IndexPutImpl IndexAdd IndexFill IndexFillTensor Nonzero NonzeroV2 Cumprod "
        "RepeatInterleave RepeatInterleaveInt RepeatInterleaveWithDim RepeatInterleaveIntWithDim "
        "Equal IsClose IsFinite NanToNum All Any",
        _COMPLEX,
        _REAL_PARTS,
    ),
    Limit("Index Roll", _COMPLEX, _REAL_PARTS, ("910B", "A3", "310P")),
    Limit("Abs Tan ReflectionPad1d ReflectionPad2d", ("complex32", "complex64"), _REAL_PARTS, ("310P",)),
    Limit("Normal", _COMPLEX, "Draw the two parts as floats, and join them with torch.complex."),
    Limit(
        f"{_PRODUCTS} {_NORMS} {_ACTIVATIONS} {_POOLS} Dot Relu Tanh Lerp Norm LinalgVectorNorm LogSumExp Roll Polar "
        "Std StdMeanCorrection VarCorrection VarMean MaxDim MinDim",
        ("float64",),
        "Use float32, or do this on the host.",
    ),
    Limit(f"{_PRODUCTS} Softmax LogSoftmax", _INTEGERS, "Use float32, which is exact up to 2**24."),
    Limit("Polar Slogdet Svd TriangularSolve", ("float16", "bfloat16"), "Cast it to float32 first."),
    Limit(
        "aclStft",
        _ACL_DTYPES,
        REAL_STFT,
        ("950",),
        "its page in CANN 9.1, and vllm-project/vllm-omni, pull request 7361",
    ),
    Limit(
        "IndexFill IndexFillTensor",
        _ACL_DTYPES,
        "Use masked_fill.",
        ("310P",),
        "its page in CANN's ops-nn, and vllm-ascend, vllm_ascend/device/device_op.py",
    ),
)


@functools.cache
def _kernels() -> list[str]:
    try:
        return kernel_names(run_folder())
    except FileNotFoundError:  # a process that outlived its run
        return []


def attach() -> None:
    """Give the stand-in this chip's limits."""
    kernels = _kernels()
    refuses = (ctypes.c_uint64 * (len(TOTALS) + len(kernels))).in_dll(runtime.library, "standin_refuses")
    for limit in LIMITS:
        bits = sum(1 << _ACL_DTYPES[name] for name in limit.dtypes)
        for counter, kernel in enumerate(kernels, len(TOTALS)):
            if limit.covers(kernel):
                refuses[counter] |= bits


def check(op: Any, args: Any, seen: int) -> None:
    """Raise what CANN would, for an operator that launched a refused kernel or a legacy one."""
    if seen & runtime.REFUSED:
        bits = ctypes.c_uint64()
        kernel = _kernels()[runtime.library.standin_refusal(ctypes.byref(bits)) - len(TOTALS)]
        given = [name for name, bit in _ACL_DTYPES.items() if bits.value >> bit & 1]
        if kernel == "aclnnInplaceCopy" and given == ["bfloat16"]:  # its page allows that, and it computes nothing
            return
    else:  # the stand-in does not see a legacy operator's tensors
        kernel = "a legacy operator"
        tensors = (arg for arg in leaves(args) if isinstance(arg, Tensor) and on_device(arg))
        given = ["bfloat16"] if any(tensor.dtype is torch.bfloat16 for tensor in tensors) else []
    for limit in LIMITS:
        if limit.covers(kernel) and (refused := [name for name in given if name in limit.dtypes]):
            fault = "does not run" if limit.dtypes is _ACL_DTYPES else f"takes no {refused[0]}"
            message = f"{op._schema.name} needs {kernel}, which {fault} on {runtime.chip_family}"
            findings.note("contract_violation", f"{message} (source: {limit.source})", limit.fix)
            raise ContractError(f"dry run: {message}. {limit.fix}")
