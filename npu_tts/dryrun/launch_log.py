"""Reads what this thread has sent to the stand-in, as work for the cost model.

An entry of the log (runtime.c) is a row of 64-bit words: the length of its description, the host's time, a number, a
code, and the description. A kernel's code is its counter, and its number is the address of its weight. It is described
by each tensor's dtype, format, rank, sizes and strides. A copy's number is its size.
"""

import ctypes
import functools
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from npu_tts.costmodel import work
from npu_tts.costmodel.work import Operand, Work
from npu_tts.dryrun import counters, runtime

_WAIT, _TRANSFER, _COPY = -1, -2, -3
_FRACTAL_NZ = 29
# aclDataType. The cost model takes any other for four bytes wide.
_DTYPES = {0: "float32", 1: "float16", 2: "int8", 3: "int32", 4: "uint8", 6: "int16", 9: "int64", 11: "float64"}
_DTYPES |= {12: "bool", 16: "complex64", 17: "complex128", 27: "bfloat16"}


class Launch(NamedTuple):
    """One call from the host."""

    kernels: tuple[Work, ...]  # empty for a wait
    weight: int = 0  # an address, by which the model of the L2 cache knows a weight again
    host_ns: int = 0  # the CPU time of its thread at the call. It is kept only if values are off


def operands_of(values: Iterable[Any]) -> list[Operand]:
    """The tensors among `values`."""
    tensors = (value for value in values if hasattr(value, "stride"))
    return [Operand(tuple(each.shape), str(each.dtype).removeprefix("torch."), each.stride()) for each in tensors]


@functools.cache
def _names() -> list[str]:
    return [*counters.TOTALS, *counters.kernel_names(counters.run_folder())]


@functools.lru_cache(1 << 15)
def _kernels(description: bytes) -> tuple[Work, ...]:
    (code, *words), operands = array("q", description), []
    while words:
        dtype, layout, rank, *words = words
        sizes, strides, words = tuple(words[:rank]), tuple(words[rank : 2 * rank]), words[2 * rank :]
        tiled = layout == _FRACTAL_NZ
        operands.append(Operand(sizes, _DTYPES.get(dtype, "int32"), None if tiled else strides, tiled))
    return tuple(work.of_call(_names()[code], operands, runtime.chip))


def take() -> Iterator[Launch]:
    """Empties the log."""
    logged = runtime.this_thread.logged
    data, logged.value, at = ctypes.string_at(runtime.library.standin_log(), 8 * logged.value), 0, 0
    words = memoryview(data).cast("q")
    while at < len(words):
        length, host_ns, number, code = words[at : at + 4]
        if code == _WAIT:
            yield Launch((), 0, host_ns)
        elif code in (_TRANSFER, _COPY):
            yield Launch((Work("transfer", number) if code == _TRANSFER else Work("copy", 2 * number),), 0, host_ns)
        else:
            yield Launch(_kernels(data[8 * (at + 3) : 8 * (at + 4 + length)]), number, host_ns)
        at += 4 + length
