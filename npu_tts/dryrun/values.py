"""Computes values for the stand-in device. Its memory is host memory, so the CPU can read and write it."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from npu_tts.dryrun import recurrent
from npu_tts.dryrun.runtime import library

aten = torch.ops.aten
CPU = torch.device("cpu")

_DEVICES = {torch.device("npu", index) for index in range(16)}  # quicker than asking a device for its type
_SEQUENCES = (list, tuple)
_HALF = (torch.float16, torch.bfloat16)
_CONVOLUTIONS = {aten.convolution, aten._convolution}
_PRODUCTS = {aten.mm, aten.bmm, aten.matmul, aten.addmm, aten.baddbmm, aten.linear, *_CONVOLUTIONS}
_SUMS = {aten.sum, aten.mean, aten.native_layer_norm, aten._softmax, *_PRODUCTS}
_PRIVATE_EXTRAS = {aten.max_pool2d_with_indices, aten.log_sigmoid_forward, aten.native_dropout, aten._ctc_loss}
_WIDEST = 1 << 19  # elements; a real model's weights would take too long to widen at every call
_MANY_ROWS = 16  # from here on, widening them to float32 pays
_BLOCK = 1 << 17  # elements, which fit a processor's L2 cache in float64
_BY_ROWS = {aten.mm.default: 0, aten.matmul.default: 0, aten.linear.default: 0, aten.addmm.default: 1}  # the input


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, _SEQUENCES):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def on_device(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not value.is_cpu and value.device in _DEVICES
    if isinstance(value, _SEQUENCES):
        return any(map(on_device, value))
    return isinstance(value, torch.device) and value.type == "npu"


def new_alias(address: int, size: int, dtype: torch.dtype, conj: bool, neg: bool, *layout: Any) -> Tensor:
    """A CPU tensor on `size` bytes of device memory. `layout` is the storage offset, the shape and the strides."""
    memory = torch._C._construct_storage_from_data_pointer(address, CPU, size)
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=dtype, device=CPU).set_(memory, *layout)
    torch._C._set_conj(alias, conj)
    torch._C._set_neg(alias, neg)
    return alias


# Making an alias costs as much as a small operator, and the allocator hands out the same addresses again and again.
_cached_alias = functools.lru_cache(1 << 13)(new_alias)


def on_host(value: Any, alias: Callable[..., Tensor] = _cached_alias) -> Any:
    """An operator's argument as the CPU needs it. Pass `new_alias` if the CPU may resize it.

    A device tensor becomes a CPU tensor on the same bytes. Like a captured kernel, it knows an address and does not
    keep the memory alive.
    """
    if isinstance(value, _SEQUENCES):
        return [on_host(item, alias) for item in value]
    if not on_device(value):
        return value
    if isinstance(value, torch.device):
        return CPU
    storage, layout = value.untyped_storage(), (value.storage_offset(), value.shape, value.stride())
    return alias(storage.data_ptr(), storage.nbytes(), value.dtype, value.is_conj(), value.is_neg(), *layout)


def _worth_widening(op: Any, args: list[Any]) -> bool:
    if op.overloadpacket not in _SUMS or op._schema.is_mutable:
        return False
    # The weight comes last. The input's size must not count, since it grows with the batch.
    weight = [arg for arg in args if isinstance(arg, Tensor) and (arg.dim() > 1 or arg is args[0])][-1]
    if op.overloadpacket in _CONVOLUTIONS:  # slow in float64, and no decision depends on the last bit of an fp32 one
        return weight.dtype in _HALF and weight.numel() <= _WIDEST
    return weight.is_floating_point() and math.prod(weight.shape[-2:]) <= _WIDEST


def _slow_in_half(op: Any, args: list[Any]) -> bool:
    """Most CPUs take 5 to 30 times as long over a large product in half precision as in float32."""
    if op.overloadpacket not in _PRODUCTS or op._schema.is_mutable:
        return False
    x = args[op.overloadpacket in (aten.addmm, aten.baddbmm)]
    return x.dtype in _HALF and (op.overloadpacket in _CONVOLUTIONS or math.prod(x.shape[:-1]) >= _MANY_ROWS)


def _is_depthwise_along_rows(op: Any, args: list[Any]) -> bool:
    if op.overloadpacket not in _CONVOLUTIONS:
        return False
    _, weight, _, stride, padding, _, transposed, _, groups, *_ = args
    plain = {*stride} == {1} and {*padding} == {0} and not transposed
    return plain and len(weight) == groups > 1 and {*weight.shape[1:-1]} == {1}


def _depthwise(x: Tensor, weight: Tensor, bias: Tensor | None, _: Any, __: Any, dilation: Any, *rest: Any) -> Tensor:
    """In float64, where torch would take one channel at a time."""
    x, taps, gap = x.double(), weight[:, 0].double().split(1, -1), dilation[-1]
    steps = x.shape[-1] - (len(taps) - 1) * gap
    out = x[..., :steps] * taps[0]
    for index, tap in enumerate(taps[1:], 1):
        out.addcmul_(x[..., index * gap : index * gap + steps], tap)
    return out if bias is None else out.add_(bias.view_as(taps[0]))


def _has_many_blocks(op: Any, args: list[Any]) -> bool:
    """Whether this is a large input times one small matrix, as in a vocoder."""
    if (at := _BY_ROWS.get(op)) is None:
        return False
    x, weight = args[at : at + 2]
    biases = [*args[:at], *args[at + 2 :]]
    one_matrix = weight.dim() == 2 and all(bias is None or bias.dim() < 2 for bias in biases)
    return one_matrix and weight.numel() <= _BLOCK and x.numel() > 2 * _BLOCK


def _in_blocks(op: Any, wide: torch.dtype, *args: Any, **kwargs: Any) -> Tensor:
    """Widens a few rows at a time. Widening them all takes several times as long as the product."""
    x = args[at := _BY_ROWS[op]]
    before, after = ([arg if arg is None else arg.to(wide) for arg in part] for part in (args[:at], args[at + 1 :]))
    blocks = x.reshape(-1, x.shape[-1]).split(max(1, _BLOCK // x.shape[-1]))
    results = [op._op(*before, block.to(wide), *after, **kwargs).to(x.dtype) for block in blocks]
    return torch.cat(results).view(*x.shape[:-1], -1)


def cpu_function(op: Any, args: list[Any]) -> Callable[..., Any]:
    """The function that computes an aten operator on the CPU.

    Sums over small weights are taken in float64 and rounded once. The CPU's order of summation depends on the shapes.
    In lower precision a batch would differ from its single rows in the last bit, and would sample other tokens.
    """
    wide = torch.float64 if _worth_widening(op, args) else torch.float32 if _slow_in_half(op, args) else None
    if wide is None:
        return recurrent.ON_CPU.get(op, op._op)
    if _is_depthwise_along_rows(op, args):
        return _depthwise
    if _has_many_blocks(op, args):
        return functools.partial(_in_blocks, op, wide)

    def widened(*args: Any, **kwargs: Any) -> Any:
        if op.overloadpacket is aten._softmax:
            args = (*args[:2], False)
        return op._op(*[arg.to(wide) if isinstance(arg, Tensor) else arg for arg in args], **kwargs)

    return widened


def first_result_alone(op: Any, outputs: list[Any]) -> list[Any]:
    """Some operators also return what only their gradient needs, which torch-npu keeps in a layout of its own."""
    return outputs[:1] if op.overloadpacket in _PRIVATE_EXTRAS else outputs


def store(outputs: list[Any], results: Any) -> None:
    """Copy each result into the memory that torch-npu gave it."""
    for output, result in zip(outputs, leaves(results), strict=False):
        if not isinstance(output, Tensor) or not isinstance(result, Tensor) or not result.numel():
            continue  # batch norm has no statistics to give in inference, though torch-npu makes room for them
        if output.data_ptr() != result.data_ptr():
            output.copy_(result if result.shape == output.shape else result.reshape(output.shape))


def zero(tensor: Tensor) -> None:
    library.standin_zero(tensor.data_ptr(), tensor.nbytes)
