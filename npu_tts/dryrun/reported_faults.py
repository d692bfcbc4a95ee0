"""Calls that are within the documented contracts, and that people have seen fail on a card."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from npu_tts.dryrun import findings, runtime


@dataclass(frozen=True)
class ReportedFault:
    applies: Callable[..., bool]  # given the result and the positional arguments
    chips: Collection[str]
    what: str
    fix: str
    source: str


def _shrinks_far(result: Tensor, source: Tensor, *args: Any) -> bool:
    """The reports are of 480 times. CANN's tiling is made for up to 50 (ops-cv, upsample_linear1d_tiling.cpp)."""
    return source.shape[-1] > 50 * result.shape[-1]


def _is_short_bnsd(result: Tensor, x: Tensor, cos: Tensor, *args: Any) -> bool:
    bnsd = x.dim() == 4 and x.shape[1] > 1 and cos.shape[1:3] == (1, x.shape[2])
    return bnsd and x.shape[3] // 2 * x.itemsize % 32 == 0 and x.shape[0] * x.shape[1] > 8 * x.shape[2]


BY_OPERATOR = {
    "aten::upsample_linear1d": ReportedFault(
        _shrinks_far,
        ("910B", "A3"),
        "shrinks by more than 50 times, which has stopped cards with error 507015",
        "For an even factor n, average the two middle samples of each block: "
        "(x[..., n // 2 - 1 :: n] + x[..., n // 2 :: n]) / 2. For an odd one, take the middle sample.",
        "vllm-project/vllm-omni, pull request 5242; QwenAudio/CosyVoice, pull request 1937",
    ),
    "npu::npu_rotary_mul": ReportedFault(
        _is_short_bnsd,
        ("910B", "A3"),
        "gets BNSD with batch * heads over 8 * sequence, which has stopped cards with error EZ9999",
        "Transpose to BSND, which has no such limit.",
        "vllm-project/vllm-omni, pull request 5608",
    ),
}


def check(name: str, args: Any, result: Any) -> None:
    """Records a finding. The program goes on, with the right values."""
    fault = BY_OPERATOR[name]
    if runtime.chip_family in fault.chips and fault.applies(result, *args):
        findings.note("reported_fault", f"{name} {fault.what} (source: {fault.source})", fault.fix)
