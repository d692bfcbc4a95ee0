"""The kinds of finding, and what each costs.

A finding's estimated time is that of the launches and waits that it adds on the host, and of the kernels that it adds
on the device. Its `cost` is a count in launches.
"""

from dataclasses import dataclass

from npu_tts.costmodel import constants
from npu_tts.costmodel.ranges import Range, total

_WAIT_COST = 10


@dataclass(frozen=True)
class Kind:
    weight: int | None  # None if it stops the program or changes its results: that comes before any cost
    fix: str
    launches: int = 0
    waits: int = 0
    kernels: tuple[str, ...] | None = ()  # the classes of its operator's kernels that it pays for. None is all of them

    @property
    def host_time(self) -> Range:
        """After a wait the device is idle until the next launch."""
        return total([constants.EAGER_LAUNCH.times(self.launches + self.waits), constants.WAIT.times(self.waits)])


KINDS = {
    "contract_violation": Kind(
        None, "Keep the call within the vendor's contract for this chip, or use plain PyTorch there."
    ),
    "reported_fault": Kind(None, "People have seen this call fail on a card. Write it another way."),
    "frozen_value": Kind(
        None, "A replay keeps the capture's numbers and addresses. Hold this in a device tensor, and set it with copy_."
    ),
    "not_for_graphs": Kind(
        None, "Huawei documents this operator as unsupported in a graph. Use another, or leave it eager."
    ),
    "needs_transfer": Kind(
        None,
        "The dry run added `from torch_npu.contrib import transfer_to_npu`. On a card, put that after `import torch`, "
        'or say "npu".',
    ),
    "cuda_import": Kind(None, "This package needs CUDA. Guard the import, and see that the other path gives audio."),
    "unknown_values": Kind(
        None, "The dry run's own limit: results after this may be garbage. Is `_disable_current_modes` in use here?"
    ),
    "cpu_fallback": Kind(
        2 * _WAIT_COST,
        "torch-npu computes this on the host. Write it with operators that the NPU has.",
        waits=2,
        kernels=None,
    ),
    "float_mask": Kind(  # 15 launches in the place of 2
        13,
        "Pass a bool mask, True where a position is visible, or is_causal=True. A float mask unfuses attention.",
        launches=13,
        kernels=None,
    ),
    "blocking_call": Kind(
        _WAIT_COST,
        "The host waits here. In a loop, keep the value on the device or copy from pinned memory.",
        waits=1,
        kernels=("transfer",),
    ),
    "aclop_fallback": Kind(
        _WAIT_COST,
        "torch-npu runs this as a legacy operator, which no graph can hold. Set torch.npu.config.allow_internal_format "
        "= False and jit_compile=False. If it stays, write it with other operators.",
        launches=10,  # a guess
    ),
    "ai_cpu": Kind(_WAIT_COST, "Give it a dtype that the AI Core has.", kernels=("ai_cpu",)),
    "float64": Kind(
        1, "Use float32, or do this on the host. The NPU casts to float32 when asked for float64.", kernels=None
    ),
    "non_contiguous_input": Kind(
        1, "The fused operator needs a copy of this input first. Produce it contiguous.", kernels=("copy",)
    ),
}
REAL_STFT = (
    "Call npu_tts.optimize(model), or use npu_tts.layers.stft.Stft. Both compute torch.stft and torch.istft on real "
    "tensors, with no wait."
)
ONE_OFF = "Outside any loop, as when weights are uploaded. Nothing to fix."

CANNOT_SEE = (
    "a card's real times",
    "code that this run did not reach",
    "CANN's arithmetic, and its checks beyond the documented contracts",
    "AI_CPU operators beyond the known ones",
    "races between streams, and limits on graphs",
    "work outside PyTorch, such as ONNX Runtime's",
)
