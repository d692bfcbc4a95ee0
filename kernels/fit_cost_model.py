"""Refits the classes of the cost model, and prints the error on measurements that the fit has not seen.

Each SOURCE is a capture that has shapes, or a table of times by operator and shape, or a folder with such a table named
kernels.csv. A table has the columns source_file, model, chip, type, input_shapes, input_dtypes, output_shapes,
output_dtypes, n, median_us and total_us, with JSON lists for shapes and dtypes. A type that ends in _call is a whole
aclnn call, with the kernels that CANN adds to it. A class with too few measurements keeps its constants.
"""

import json
import math
import re
import statistics
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from scipy.optimize import least_squares

from npu_tts.costmodel import timing, work
from npu_tts.costmodel.constants import CLASSES
from npu_tts.costmodel.measured import Measured, operands_of
from npu_tts.errors import InputError
from npu_tts.platform.chips import Chip, parse_chip
from npu_tts.platform.text import open_text
from npu_tts.profiler.readers import layout
from npu_tts.profiler.readers.shapes import read_shapes
from npu_tts.profiler.readers.table import CsvTable

FOLDS, LEAST_SHAPES = 5, 10
DECODE_ROWS = 64  # a kernel with at most this many rows belongs to a decode step
STEP_CLASSES = ("matmul", "norm", "elementwise", "swiglu")
# The model takes any unknown kernel for an elementwise one, but only those that are may set its constants.
ELEMENTWISE = re.compile(r"(aclnn)?(Add|Sub|Mul|Cast|RealDiv|Pow|Neg|Abs|Sigmoid|Sin|Cos|Exp|Greater|Less|Equal)s?")
NOT_MODELLED = re.compile(r"Quant|Grad|Backprop|KvRmsNorm|LpNorm|Metadata|ScatterElements|IndexPut")
LISTS = [f"{side}_{part}" for side in ("input", "output") for part in ("shapes", "dtypes")]
COLUMNS = "type", "model", "chip", "n", "median_us", "total_us", *LISTS
COSTS = np.array([kind.costs for kind in CLASSES.values()], float)


class Row(NamedTuple):
    measured: Measured
    model: str
    kinds: list[str]  # of its kernels. The operator's own is first
    terms: np.ndarray  # what each of COSTS is multiplied by

    @property
    def fold(self) -> int:
        """All the measurements of one shape are in one fold."""
        return zlib.crc32(repr((self.kinds, self.measured.operands)).encode()) % FOLDS

    def error(self, costs: np.ndarray) -> float:
        return abs(float((self.terms * costs).sum()) / self.measured.median_us - 1)


def row_of(measured: Measured, model: str, chip: Chip) -> Row | None:
    name, own = measured.type.removesuffix("_call"), measured.work
    unknown = own.kind == "elementwise" and not ELEMENTWISE.fullmatch(name)
    if unknown or (NOT_MODELLED.search(name) and own.kind != "int8_matmul"):
        return None
    if not measured.operands or measured.median_us <= 0:
        return None
    kernels = work.of_call(name, measured.operands, chip) if name != measured.type else [own]
    terms = np.zeros_like(COSTS)
    for kernel in kernels:
        terms[list(CLASSES).index(kernel.kind)] += timing.terms(kernel, chip)
    return Row(measured, model, [*dict.fromkeys([own.kind, *(kernel.kind for kernel in kernels)])], terms)


def read_table(path: Path, chip: Chip) -> Iterator[Row | None]:
    """A row that names no chip was measured on `chip`."""
    for cells in CsvTable(path, {name: (name,) for name in COLUMNS}, len(COLUMNS)).batches():
        for name, model, where, calls, median, whole, *lists in zip(*cells.values(), strict=True):
            try:
                parsed = [json.loads(text) for text in lists]
                operands = *operands_of(*parsed[:2]), *operands_of(*parsed[2:])
                count, *times = (float(text.replace(",", ".")) for text in (calls or "1", median, whole or median))
                if not all(map(math.isfinite, (count, *times))):
                    raise ValueError("a number is not finite")
                measured = Measured(name.strip(), operands, round(count), times[0], times[1])
            except (ValueError, TypeError) as error:
                raise InputError(f"A row for {name} in {path} cannot be read: {error}") from None
            yield row_of(measured, model.strip(), parse_chip(where.strip("? ")) if where.strip("? ") else chip)


def is_table(path: Path) -> bool:
    with open_text(path.open("rb"), "replace") as file:
        return "median_us" in file.read(4096).lower()


def read(source: Path, chip: Chip) -> list[Row]:
    table = source / "kernels.csv" if source.is_dir() else source
    if table.is_file() and is_table(table):
        rows = [*read_table(table, chip)]
    else:
        rows = [row_of(measured, source.name, chip) for measured in read_shapes(layout.find(source).tables)]
    if not any(rows):
        raise InputError(f"{source} has no kernel with shapes. Record it at Level1, with record_shapes=True.")
    kept = [row for row in rows if row]
    click.echo(f"{source}: {len(kept)} of {len(rows)} rows are of operators that the model has a class for.", err=True)
    return kept


def fit(rows: Sequence[Row], kinds: Collection[str]) -> np.ndarray:
    """Minimises the error of the logarithm, so that a small kernel counts as much as a large one."""
    rows = [row for row in rows if set(row.kinds) & set(kinds)]
    seen = {kind for row in rows for kind in row.kinds}
    free = np.array([kind in kinds and kind in seen for kind in CLASSES])[:, None] & (COSTS > 0)
    terms, times = np.array([row.terms for row in rows]), np.array([row.measured.median_us for row in rows])

    def costs(values: np.ndarray) -> np.ndarray:
        filled = COSTS.copy()
        filled[free] = values
        return filled

    def residuals(values: np.ndarray) -> np.ndarray:
        return np.log((terms * costs(values)).sum((1, 2)) / times)

    if not free.any():
        return COSTS
    return costs(least_squares(residuals, COSTS[free], bounds=(1e-3, np.inf), loss="soft_l1", f_scale=0.2).x)


def unseen_errors(rows: Sequence[Row], kinds: Collection[str]) -> dict[str, list[float]]:
    """By class: each measurement's error under a fit that has not seen its shape."""
    errors = defaultdict(list)
    for fold in range(FOLDS):
        costs = fit([row for row in rows if row.fold != fold], kinds)
        for row in rows:
            for kind in row.kinds[:1] if row.fold == fold else ():
                errors[kind].append(row.error(costs))
    return errors


def unseen_steps(rows: Sequence[Row], kinds: Collection[str]) -> dict[str, float]:
    """By model: the error of the sum over its decode kernels, under a fit that has not seen that model."""
    errors = {}
    for model in dict.fromkeys(row.model for row in rows):
        step = [row for row in rows if row.model == model and row.kinds[0] in STEP_CLASSES and is_decode(row)]
        others = [row for row in rows if row.model != model]
        if others and model != "misc" and len(step) >= 4 and any(row.kinds[0] == "matmul" for row in step):
            costs = fit(others, kinds)
            estimated = sum(row.measured.calls * float((row.terms * costs).sum()) for row in step)
            errors[model] = estimated / sum(row.measured.calls * row.measured.median_us for row in step) - 1
    return errors


def is_decode(row: Row) -> bool:
    first = row.measured.operands[0]
    return first.size <= DECODE_ROWS * first.shape[-1]


@click.command(help=__doc__)
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--chip", default="910B3", show_default=True, help="The chip of a source that does not name it.")
@click.option("--only", multiple=True, type=click.Choice(list(CLASSES)), help="Refit only this class. Repeatable.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def main(sources: tuple[Path, ...], chip: str, only: tuple[str, ...], as_json: bool) -> None:
    try:
        rows = [row for source in sources for row in read(source, parse_chip(chip))]
    except InputError as error:
        raise click.UsageError(str(error)) from None
    shapes = Counter(kind for row in rows for kind in row.kinds)
    kinds = [kind for kind in only or CLASSES if shapes[kind] >= LEAST_SHAPES]
    if not kinds:
        raise click.UsageError(f"No class has the {LEAST_SHAPES} shapes that a fit needs. Add another source.")
    fitted, errors, steps = fit(rows, kinds), unseen_errors(rows, kinds), unseen_steps(rows, kinds)
    classes = {
        kind: {
            "costs": [float(f"{cost:.3g}") for cost in costs],
            "shapes": shapes[kind],
            "median_error": statistics.median(errors[kind]) if errors[kind] else None,
            "p90_error": float(np.percentile(errors[kind], 90)) if errors[kind] else None,
        }
        for kind, costs in zip(CLASSES, fitted, strict=True)
        if kind in kinds
    }
    if as_json:
        click.echo(json.dumps({"classes": classes, "decode_steps": steps}, indent=1))
        return
    click.echo(f"{'Class':<18}{'Shapes':>6}{'Median':>8}{'p90':>7}  Costs for npu_tts/costmodel/constants.py")
    for kind, found in classes.items():
        median, p90 = ("-" if found[key] is None else f"{found[key]:.0%}" for key in ("median_error", "p90_error"))
        click.echo(f"{kind:<18}{found['shapes']:>6}{median:>8}{p90:>7}  {found['costs']}")
    click.echo(f"The errors are on shapes that the fit has not seen, in {FOLDS} folds.")
    for model, miss in steps.items():
        click.echo(f"The sum over the decode steps of {model}, with that model left out of the fit: {miss:+.0%}")


if __name__ == "__main__":
    main()
