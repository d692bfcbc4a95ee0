"""What a kernel has to do, from its name and its operands.

A name is that of an aclnn call, such as aclnnMatmul, or a kernel's type in a capture, such as MatMulV2, or
`triton.OPERATOR`. The operands are the inputs in order, then the outputs.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from npu_tts.platform.chips import Chip

_ITEM_SIZES = {"bool": 1, "int8": 1, "uint8": 1, "int16": 2, "float16": 2, "bfloat16": 2}
_ITEM_SIZES |= {"int64": 8, "float64": 8, "complex64": 8, "complex128": 16}
_FRACTAL = 16  # the cube unit works on blocks of 16 rows
_FLOAT32_MATMUL = 3.5  # the peak in half precision over that in float32 (Ascend/msmodeling, tensor_cast/device.py)
_FLOAT32_CONVOLUTION = 2  # torch-npu allows HF32 for convolutions by default


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None  # None if it is known to be contiguous
    tiled: bool = False  # in the NZ layout

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * _ITEM_SIZES.get(self.dtype, 4)

    def is_contiguous(self, transposed: bool = False) -> bool:
        dimensions, step = list(zip(self.shape, self.strides or (), strict=False)), 1
        if transposed:
            dimensions[-2:] = dimensions[-2:][::-1]
        for size, stride in reversed(dimensions):
            if size != 1 and stride != step:
                return not self.size
            step *= size
        return True


class Work(NamedTuple):
    """One kernel on the device."""

    kind: str  # a class in `constants.CLASSES`
    nbytes: float = 0  # that it reads and writes
    flops: float = 0
    items: int = 0  # if the kernel gives each core whole items, such as heads: their number
    weight: int = 0  # the part of `nbytes` that is a weight, which may still be in the L2 cache
    tiled: bool = False  # that weight is in the NZ layout
    passes: int = 1  # how many times as long as its class's usual item each of its items takes


Operands = Sequence[Operand]


def _bytes(operands: Operands) -> int:
    return sum(each.nbytes for each in operands)


def _plain(kind: str) -> Callable[[Operands], Work]:
    return lambda operands: Work(kind, _bytes(operands))


def _matmul(operands: Operands, kind: str = "matmul") -> Work:
    x, weight, out = operands[0], operands[1], operands[-1]
    columns = out.shape[-1] if out.shape else 1
    rows = max(1, out.size // max(1, columns))
    depth, batch = x.size // rows, math.prod(weight.shape[:-2]) if not weight.tiled else 1
    if len(x.shape) == 2 < len(out.shape):  # each matrix of the weight multiplies the same rows
        depth = x.shape[1]
    padded = batch * math.ceil(rows / max(1, batch) / _FRACTAL) * _FRACTAL
    flops = 2 * padded * depth * columns * (_FLOAT32_MATMUL if x.dtype == "float32" else 1)
    return Work(kind, _bytes(operands), flops, weight=weight.nbytes, tiled=weight.tiled)


def _convolution(operands: Operands) -> Work:
    """Each weight is used once at each position of the shorter side, also in a transposed convolution."""

    def positions(operand: Operand) -> int:
        in_blocks = len(operand.shape) == 5 and len(weight.shape) == 4  # NC1HWC0, as a capture shows it
        return operand.size // max(1, operand.shape[1] * (operand.shape[4] if in_blocks else 1))

    x, weight, out = operands[0], operands[1], operands[-1]
    flops = 2 * weight.size * min(positions(x), positions(out)) * (_FRACTAL if _is_depthwise(operands) else 1)
    return Work("convolution", _bytes(operands), flops * (_FLOAT32_CONVOLUTION if x.dtype == "float32" else 1))


def _is_depthwise(operands: Operands) -> bool:
    x, weight = operands[0].shape, operands[1].shape
    return len(x) == len(weight) and weight[1] == 1 < x[1] == weight[0]


def _attention(operands: Operands) -> Work:
    """With a page table, every page that it names is read. Each key is used for all the queries of its row."""
    q, keys = operands[0], operands[1]
    batch, width = q.shape[0], math.prod(keys.shape[2:])
    table = next((each for each in operands[3:] if each.dtype == "int32" and len(each.shape) == 2), None)
    by_head = len(keys.shape) == 4 and keys.shape[1] < keys.shape[2] and q.shape[1] % keys.shape[1] == 0
    if table and by_head:  # (pages, heads, page size, dim)
        positions, width = table.size * keys.shape[2], keys.shape[1] * keys.shape[3]
    elif table:
        positions = min(table.size, keys.shape[0]) * keys.shape[1]
    else:
        positions = keys.shape[0] * keys.shape[1]
    read = 2 * positions * width * keys.nbytes / max(1, keys.size)
    heads = keys.shape[2] if len(keys.shape) == 4 and not by_head else math.ceil(width / 128)
    return Work("attention", read + 2 * q.nbytes, 4 * q.size * positions / max(1, batch), batch * heads)


def _gather(operands: Operands, by_element: bool = False) -> Work:
    """Whole rows are moved in blocks, and single elements one at a time."""
    kind = "element_index" if by_element or len(operands[0].shape) == 1 else "index"
    return Work(kind, _bytes(operands[1:]) + operands[-1].nbytes)


def _scatter(operands: Operands) -> Work:
    largest = max(each.nbytes for each in operands)
    return Work("index", 2 * (_bytes([each for each in operands if each.nbytes < largest]) or largest))


def _transdata(operands: Operands) -> Work:
    """A weight in FRACTAL_Z has four dimensions, and an activation in NC1HWC0 has five."""
    is_weight = max(len(each.shape) for each in operands) < 5
    return Work("weight_layout" if is_weight else "layout", _bytes(operands))


def _view_copy(operands: Operands) -> Work:
    return Work("copy", 2 * operands[min(4, len(operands) - 1)].nbytes)


# The first pattern that matches the start of a name counts. Each has the least number of operands that it needs.
_RULES: tuple[tuple[str, int, Callable[[Operands], Work]], ...] = (
    (r".*weightquant", 3, functools.partial(_matmul, kind="int8_matmul")),
    (r"(transpose|quant)?(batch)?matmul|[ab]?mm$|addmm|baddbmm|gemm|mv$|linear", 3, _matmul),
    (r"(depthwise)?conv(olution|\dd|transpose)", 3, _convolution),
    (r"(fusedinfer|(incre|prompt)?flash|paged)attention", 4, _attention),
    (r".*norm(v\d|bias)?$", 1, _plain("norm")),
    (r"swiglu|.*rotary|.*rope", 1, _plain("swiglu")),
    (r"sort|argsort|(apply)?topk", 1, _plain("sort")),
    (r"(log)?softmax|reduce|mean|sum|arg(max|min)|a(max|min)|cumsum|(max|min)dim|var|std", 1, _plain("reduction")),
    (r"index(copy|put|add|fill)|scatter|reshapeandcache", 1, _scatter),
    (r"gather(elements.*)?$", 2, functools.partial(_gather, by_element=True)),
    (r"index|gather|embedding", 2, _gather),
    (r"transdata", 1, _transdata),
    (r"viewcopy", 1, _view_copy),
    (r"(strided)?slice|asstrided", 1, lambda operands: Work("copy", 2 * operands[-1].nbytes)),
    (r"copy|cat|concat|stack|pack|tensormove|transpose|broadcastto|split", 1, _plain("copy")),
    (r".*pad(nd|v\d|\dd)?$|repeat|tile|flip|roll", 1, _plain("copy")),
)


def _bare(name: str) -> str:
    return re.sub(r"^aclnn|inplace|_", "", name.lower())


def of_kernel(name: str, operands: Operands) -> Work:
    """A kernel as a capture lists it. It counts as elementwise if no rule fits its name and its shapes."""
    bare = _bare(name)
    for pattern, least, rule in _RULES:
        if len(operands) >= least and re.match(pattern, bare):
            with suppress(IndexError, ZeroDivisionError):
                return rule(operands)
    return Work("elementwise", _bytes(operands))


def of_call(name: str, operands: Operands, chip: Chip) -> list[Work]:
    """All the kernels of one aclnn call. Besides the operator's own, CANN adds copies, casts and changes of layout."""
    bare = _bare(name)
    if bare.startswith(("addmm", "baddbmm")) and len(operands) > 3:  # these take the bias first
        operands = [*operands[1:3], operands[0], *operands[3:]]
    own = of_kernel(name, operands)
    if own.kind == "index" and chip.family.operators == "reduced" and bare.startswith(("indexcopy", "scatter")):
        on_ai_cpu = any(each.dtype == "int64" for each in operands) and not bare.startswith("scatternd")
        own = own._replace(kind="ai_cpu") if on_ai_cpu else own
    copies = [Work("copy", 2 * each.nbytes) for each in _strided(own, operands)]
    if bare.startswith(("copy", "cast")):  # for these, such a copy is the operator itself
        converts = len({each.dtype for each in operands}) > 1
        return [*copies, *[Work("elementwise", own.nbytes)] * (converts or not copies)]
    return [*copies, *_conversions(own, operands, chip), own, *_after(own, bare, operands, chip)]


def _strided(own: Work, operands: Operands) -> Iterator[Operand]:
    """A matmul reads a transposed matrix as it is, and no kernel copies a whole KV cache."""
    for each in operands:
        as_it_is = own.kind.endswith("matmul") and each.is_contiguous(transposed=True)
        if not (each.is_contiguous() or as_it_is or (own.kind in ("attention", "index") and each.nbytes > own.nbytes)):
            yield each


def _conversions(own: Work, operands: Operands, chip: Chip) -> Iterator[Work]:
    """The sources are aclnn_convolution.cpp and matmul_util.cpp in CANN's ops-nn."""
    if own.kind in ("matmul", "convolution") and len(operands) > 3 and operands[2].dtype == "bfloat16":
        yield Work("elementwise", 3 * operands[2].nbytes)  # the bias goes to float32 at every call
    if own.kind == "convolution" and chip.speed.convolution_layouts:
        yield Work("layout", 2 * operands[0].nbytes)
        yield Work("depthwise_layout" if _is_depthwise(operands) else "weight_layout", 2 * operands[1].nbytes)
    if own.kind == "elementwise":
        floats = [each for each in operands if "float" in each.dtype and each.size > 1]
        widest = max((each.nbytes // each.size for each in floats), default=0)
        for each in floats:
            if each.nbytes < widest * each.size:
                yield Work("elementwise", each.nbytes + widest * each.size)


def _after(own: Work, bare: str, operands: Operands, chip: Chip) -> Iterator[Work]:
    if own.kind == "convolution" and chip.speed.convolution_layouts:
        yield Work("layout", 2 * operands[-1].nbytes)
    if bare.startswith("applytopk"):  # a full sort, and then the filter
        yield Work("reduction", own.nbytes)


def of_triton(name: str, operands: Operands, items: int) -> Work:
    """One of our Triton kernels, whose last operand is a result. They run on the vector cores, an item at a time.

    Of a table or a cache that is far larger than the first operand and the result, only a few rows are touched.
    """
    if not operands:
        return Work("triton")
    first, result = operands[0], operands[-1]
    if name.endswith("embedding_sum"):
        return Work("triton", result.nbytes * (first.shape[-1] + 2), items=items)
    if name.endswith("split_qkv"):
        return Work("triton", 2 * first.nbytes, items=items)
    if name.endswith("short_attention"):
        tokens = first.shape[1]
        positions = tokens if tokens > 2 else _FRACTAL  # a step with a cache reads the whole of that cache
        return Work("triton_attention", first.nbytes + result.nbytes, 4 * result.size * positions, items)
    if name.endswith("norm_swiglu") and len(operands) > 2:  # it multiplies both of its addends by the weight
        weight, rows = operands[2], _FRACTAL * math.ceil(first.size / first.shape[-1] / _FRACTAL)
        flops = 4 * rows * weight.size * (_FLOAT32_MATMUL if weight.dtype == "float32" else 1)
        return Work("triton_matmul", _bytes(operands), flops, items, weight.nbytes)
    if name.endswith("repetition_aware"):  # a row is next_token's work for each 2,048 ids, and may need a second draw
        return Work("triton_sampling", _bytes(operands), items=items, passes=math.ceil(first.shape[-1] / 2048) + 1)
    if name.endswith("next_token"):
        return Work("triton_sampling", _bytes(operands), items=items)
    return Work("triton", _bytes(operands))
