"""Checks each operator call for patterns that are cheap on CUDA and costly on Ascend."""

import sys
import traceback
from typing import Any

import torch
from torch import Tensor

from npu_tts.dryrun import ai_cpu, capture, clock, data_dependent, data_shapes, frames, reported_faults, runtime
from npu_tts.dryrun.findings import Progress, note
from npu_tts.dryrun.vendor.registry import FULL_CHIPS

aten = torch.ops.aten

_COPIES = {aten.to, aten._to_copy, aten.copy_}
_NO_WORK = {*_COPIES, aten.clone, aten.contiguous, aten.zeros, aten.zero_, aten.ones, aten.fill_}
_WINDOWS = {aten.hann_window, aten.hamming_window, aten.blackman_window, aten.bartlett_window}
_DOUBLES = (torch.float64, torch.complex128)

_READ = "Keep the value on the device (torch.where, a stop flag), and read it back once in several steps."
_UPLOAD = "Make the tensor once, before the loop, or copy from pinned memory with non_blocking=True."
_SIZED = "The result's size depends on data. Keep shapes fixed, with torch.where or masked_fill."
_SYNCHRONIZE = "Wait only where the host needs a result."
_LEGACY = "Set torch.npu.config.allow_internal_format = False and jit_compile=False, or keep it out of the graph."
# op-plugin, LSTMKernelNpuOpApi.cpp and GRUKernelNpuOpApi.cpp. torch-npu warns of the LSTM's layers only, and only once.
_RECURRENT = "Use float16 or float32 throughout, and give an LSTM one layer, one direction and biases in each module."
_NOISE = "Draw noise outside the graph and pass it in: argmax(probabilities / exponential noise) is a sample."
# torch-npu refuses the first in a capture. It accepts the second, but users report that a card does not:
# vllm-project/vllm-omni, pull requests 7546 and 7696.
_NOT_CAPTURED = {aten.bernoulli.default, aten.multinomial.default, aten.multinomial.out}


def _waited(op: Any, seen: int) -> None:
    name = op._schema.name
    if seen & runtime.SIZED or op.overloadpacket in data_dependent.READ_BACK:
        is_a_read = op.overloadpacket in (aten.equal, aten.allclose)
        note("blocking_call", name, _READ if is_a_read else _SIZED, back_to_back=True)
        if not is_a_read:
            data_shapes.found(name)
    elif op.overloadpacket is aten._local_scalar_dense:
        note("blocking_call", f"{name} (item, int or if)", _READ, back_to_back=True)
    elif seen & runtime.DOWNLOADED:
        note("blocking_call", f"{name} (to the host)", _READ)
    else:
        note("blocking_call", f"{name} (from the host)", _UPLOAD)


def after_torch_npu(op: Any, seen: int) -> None:
    """`seen` holds the bits of `runtime` that say what the operator did."""
    if seen & runtime.AFTER_UNSEEN:
        note("unknown_values", "a kernel before this line was launched where the dry run could not see it")
    if seen & runtime.ROUND_TRIP and not seen & runtime.SIZED:
        runtime.count_fallback()
        note("cpu_fallback", op._schema.name)
    elif seen & runtime.WAITED:
        _waited(op, seen)
    if seen & runtime.LEGACY and op.namespace == "aten" and op.overloadpacket not in _NO_WORK:
        note("aclop_fallback", op._schema.name, _RECURRENT if op.overloadpacket in (aten.lstm, aten.gru) else None)
        note(
            "not_for_graphs",
            f"{op._schema.name} runs as a legacy operator, which a capture refuses",
            _LEGACY,
            eager=True,
            only_in_loop=True,
        )


def made_from_host_data(tensor: Tensor) -> None:
    """`torch.tensor(data, device=...)` and a list used as an index upload without passing a dispatch mode."""
    if tensor.numel():
        note("blocking_call", "torch.tensor, or a list as an index (from the host)", _UPLOAD)
    if tensor.dtype in _DOUBLES:
        note("float64", "torch.tensor")


def synchronized(*args: Any) -> None:
    note("blocking_call", "synchronize", _SYNCHRONIZE)


def _on_ai_cpu(op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if known := ai_cpu.BY_DTYPE.get(op.overloadpacket):
        dtype = kwargs.get("dtype") or getattr(args[0], "dtype", None)
        if dtype in known.dtypes:
            clock.operator.on_ai_cpu = True
            note("ai_cpu", f"{op._schema.name} on {dtype} (source: {known.source})", known.fix)
    elif op.overloadpacket is not aten.index and data_dependent.masks(op, args) and args[2].numel() > 1:
        clock.operator.on_ai_cpu = True
        note("ai_cpu", f"{op._schema.name} with a mask (source: {ai_cpu.MASKED_WRITE.source})", ai_cpu.MASKED_WRITE.fix)


_MAYBE_AI_CPU = {*ai_cpu.BY_DTYPE, *data_dependent.INDEXING}


def in_call(op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """`result` is the operator's first result."""
    packet = op.overloadpacket
    if packet not in _NO_WORK:
        Progress.operations += 1
    if packet in _MAYBE_AI_CPU:
        _on_ai_cpu(op, args, kwargs)
    if packet._qualified_op_name in reported_faults.BY_OPERATOR:
        reported_faults.check(packet._qualified_op_name, args, result)
    if isinstance(result, Tensor) and not result.is_cpu:
        asked = packet in _COPIES and any(arg is torch.float64 for arg in (*args, kwargs.get("dtype")))
        if result.dtype in _DOUBLES or asked:
            note("float64", op._schema.name + ", which gave float32" * (result.dtype is torch.float32))
    if op in _NOT_CAPTURED:
        inside = capture.capturing()
        outlook = "is reported to fail in a graph" if packet is aten.multinomial else "would stop a capture"
        note("not_for_graphs", f"{op._schema.name} {outlook}", _NOISE, eager=not inside, only_in_loop=not inside)


def is_an_integer_window(op: Any, result: Any) -> bool:
    """torch-npu 2.10 and 2.13 have this bug. It becomes a finding, and the program gets the right window."""
    if op.overloadpacket not in _WINDOWS or result.is_floating_point():
        return False
    fix = "Pass dtype=torch.float32, or make the window on the host. The dry run went on with a right one."
    note("contract_violation", f"{op._schema.name} with no dtype, which torch-npu makes in {result.dtype}", fix)
    return True


def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any) -> None:
    """A chip with reduced operators never fuses SDPA, so a float mask costs nothing there."""
    if runtime.chip_family in FULL_CHIPS and attn_mask is not None and attn_mask.is_floating_point():
        note("float_mask", f"scaled_dot_product_attention with a mask of {attn_mask.dtype}")


def packed_input(data: Tensor, batch_sizes: Tensor, *args: Any) -> None:
    """torch-npu packs sequences with their padding, which only its LSTM expects."""
    if len(data) != batch_sizes.sum():
        fix = "Its results are wrong. Run the layer on padded input, a sequence at a time, or on the host."
        note("contract_violation", "a GRU or RNN on packed sequences of different lengths", fix)


def refused_in_capture(error: BaseException | None) -> None:
    """Records why a capture failed, if the cause is something that no graph can hold."""
    if not isinstance(error, RuntimeError) or hasattr(error, "dry_run_noted") or "injected" in (text := str(error)):
        return
    if "blocking call is not allowed" in text:
        detail, fix = "a blocking call in a capture", "Move reads, uploads and shapes that depend on data out of it."
    elif "aclop" in text:
        detail, fix = "a legacy operator in a capture", _LEGACY
    elif "captur" in text.lower() and "dry run: npu::" not in text:
        detail, fix = text.strip().partition("\n")[0][:200], "Move this call out of the capture."
    else:
        return
    error.dry_run_noted = True  # type: ignore[attr-defined]
    lines = [*reversed([*traceback.walk_tb(error.__traceback__)]), *((each, each.f_lineno) for each in frames.stack())]
    note("not_for_graphs", detail, fix, frames.location_of(lines))


def capture_ends() -> None:
    """Records an error that no operator raised, such as that of `synchronize`, while it leaves the capture."""
    refused_in_capture(sys.exc_info()[1])
