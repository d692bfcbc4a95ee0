"""Kernel times that were measured on a card, with their shapes. The fit and `profile report` both read them."""

from collections.abc import Iterable
from typing import NamedTuple

from npu_tts.costmodel.work import Operand, Work, of_kernel

_DTYPES = {"float": "float32", "bf16": "bfloat16", "double": "float64"}


class Measured(NamedTuple):
    type: str
    operands: tuple[Operand, ...]
    calls: int
    median_us: float
    total_us: float
    on_ai_cpu: bool = False

    @property
    def work(self) -> Work:
        work = of_kernel(self.type, self.operands)
        return Work("ai_cpu", work.nbytes) if self.on_ai_cpu else work


def operands_of(shapes: Iterable[Iterable[int]], dtypes: Iterable[str], formats: Iterable[str] = ()) -> list[Operand]:
    """Takes CANN's names for dtypes, such as DT_BF16, and torch's. Inputs that were left out have no shape."""
    shapes, layouts = [*map(tuple, shapes)], [*formats]
    names = (name.lower().removeprefix("dt_") for name in dtypes)
    return [
        Operand(shape, _DTYPES.get(name, name), tiled=layouts[index : index + 1] == ["FRACTAL_NZ"])
        for index, (shape, name) in enumerate(zip(shapes, names, strict=False))
        if shape
    ]
