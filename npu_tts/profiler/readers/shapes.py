"""Reads each kernel's shapes from the kernel tables of a capture. Only Level1 and above record them."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from npu_tts.costmodel.measured import Measured, operands_of
from npu_tts.costmodel.work import Operand
from npu_tts.profiler.capture import NONE
from npu_tts.profiler.readers.table import KERNEL_HEADERS, CsvTable

_DESCRIPTION = {
    f"{side} {part}": (f"{side}{part}",) for side in ("input", "output") for part in ("shapes", "datatypes", "formats")
}
_HEADERS = {key: KERNEL_HEADERS[key] for key in ("duration", "type", "core")} | _DESCRIPTION
_NO_KERNELS = ("HCCL", "COMMUNICATION")


def _operands(shapes: str, dtypes: str, formats: str) -> list[Operand]:
    """A cell lists its tensors with semicolons, as in "8,1024;1024"."""
    sizes = [[int(size) for size in re.findall(r"\d{1,15}", shape)] for shape in shapes.split(";")]
    return operands_of(sizes, map(str.strip, dtypes.split(";")), formats.split(";"))


def read_shapes(paths: Sequence[Path], enough: float = math.inf) -> list[Measured]:
    """One row for each operator and shape. Kernels with no shapes, and communication, are left out.

    It stops soon after `enough` kernels.
    """
    times: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for path in paths:
        for cells in (table := CsvTable(path, _HEADERS, 1)).batches():
            if not {"type", "input shapes"} <= cells.keys() or enough <= 0:
                break
            enough -= len(cells["type"])
            blank = [""] * len(cells["type"])
            keys = zip(*(cells.get(column, blank) for column in ("type", "core", *_DESCRIPTION)), strict=True)
            for key, nanoseconds in zip(keys, table.times(cells["duration"], "duration").tolist(), strict=True):
                if nanoseconds != NONE:
                    times[key].append(nanoseconds)
    rows = []
    for (name, core, *described), each in times.items():
        operands = *_operands(*described[:3]), *_operands(*described[3:])
        if operands and core.upper() not in _NO_KERNELS:
            on_ai_cpu = core.replace("_", "").endswith("AICPU")
            rows.append(Measured(name, operands, len(each), statistics.median(each) / 1e3, sum(each) / 1e3, on_ai_cpu))
    return rows
