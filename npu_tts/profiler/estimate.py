"""Puts the cost model's estimate beside the measured time of each kernel whose shapes were recorded."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from npu_tts.costmodel import timing
from npu_tts.costmodel.measured import Measured
from npu_tts.costmodel.ranges import total
from npu_tts.costmodel.work import Work, of_triton
from npu_tts.platform.chips import CHIPS, Chip, parse_chip, reported
from npu_tts.profiler.operators import TOP

_USUAL_CHIP = "910B3"


def _work(row: Measured) -> Work:
    """CANN's types begin with a capital, and a Triton kernel has the name of its function."""
    return of_triton(row.type, row.operands, 1) if row.type.islower() and not row.on_ai_cpu else row.work


def _compared(rows: Sequence[Measured], chip: Chip) -> dict[str, Any]:
    estimated = total(timing.kernel_time(_work(row), chip).times(row.calls) for row in rows)
    measured = sum(row.total_us for row in rows)
    return {
        "count": sum(row.calls for row in rows),
        "measured_us": round(measured, 3),
        "estimated_us": estimated.as_json(),
    }


def compare(rows: Sequence[Measured], chip_name: str | None) -> dict[str, Any] | None:
    """A capture does not show what was in the L2 cache, so each weight is taken to come from memory."""
    chip = reported(chip_name) if chip_name else parse_chip(_USUAL_CHIP)
    if not rows or chip.name not in {each.name for each in CHIPS}:
        return None
    by_type = defaultdict(list)
    for row in rows:
        by_type[row.type].append(row)
    types = [{"type": name, **_compared(each, chip)} for name, each in by_type.items()]
    costliest = sorted(types, key=lambda each: -each["measured_us"])[:TOP]
    return {"chip": chip.name, "chip_assumed": not chip_name, **_compared(rows, chip), "operators": costliest}
