"""Measures each Triton kernel against the code that it replaces, and a matrix in each weight format.

It uses the sizes of the released models. On a card or a GPU it prints microseconds per call, replayed in a graph. Under
the dry run it prints device kernels per call. It cycles through many weights, so that none is in a cache.
"""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import click
from cases import cases
from rich.console import Console
from rich.table import Table

# isort: split
import torch
from torch.utils._pytree import tree_map_only

from npu_tts import ops
from npu_tts.dryrun import counting
from npu_tts.engine.device import open_target
from npu_tts.errors import NpuTtsError
from npu_tts.graph import Graphed, GraphPool
from npu_tts.layers.linear import Linear
from npu_tts.ops.contract import dtype_name
from npu_tts.options import Options
from npu_tts.platform.host import in_dry_run

CALLS, REPLAYS = 48, 20  # 48 of the matrices below are twice a 910B's L2 cache, even in int8
MATRICES = {"predictor gate and up": (1, 6144, 1024), "DiT gate and up": (22, 8192, 1024)}  # tokens, outputs, inputs


def cost(calls: Sequence[Callable[[], object]], device: torch.device) -> str:
    if in_dry_run():
        calls[0]()  # may fill a table
        with counting() as counts:
            calls[0]()
        return str(counts["device_kernels"])

    def run() -> None:
        for index in range(CALLS):
            calls[index % len(calls)]()

    graph, wait = Graphed(run, [()], pool=GraphPool(device)), torch.get_device_module(device).synchronize
    graph()
    wait()
    started = time.perf_counter()
    for _ in range(REPLAYS):
        graph()
    wait()
    return f"{(time.perf_counter() - started) / CALLS / REPLAYS * 1e6:.1f}"


def kernel_rows(target: ops.Target) -> Iterator[list[str]]:
    for operator, _, name, call in cases(target.hardware, [dtype_name(target.dtype)]):
        if name == "largest":
            continue
        sizes = {key: value for key, value in vars(call).items() if key != "hardware"}
        examples = operator.calls(call)
        args = tree_map_only(torch.Tensor, lambda t: t.to(target.device), examples[0])
        ours, without = replace(target, choices=[]), replace(target, triton="off", choices=[])
        kernels = [each.choose(operator, name, **sizes) for each in (ours, without)]
        costs = [cost([functools.partial(kernel, *args)], target.device) for kernel in kernels]
        yield [operator.name, name, ours.choices[0].reason or costs[0], costs[1]]


def matrix_rows(target: ops.Target) -> Iterator[list[str]]:
    formats = replace(target, nz=False), replace(target, nz=True), replace(target, int8=True)
    for name, (tokens, *shape) in MATRICES.items():
        x, weight, row = target.put(torch.randn(tokens, shape[1])), torch.randn(shape), [name]
        for each in formats:
            if each.nz and target.device.type != "npu":
                row.append("")
                continue
            layers = [Linear(each, name, weight, reread=True) for _ in range(1 if in_dry_run() else CALLS)]
            row.append(cost([functools.partial(layer, x) for layer in layers], target.device))
        yield row


@click.command(help=__doc__)
@click.option("--device", help="[default: the first of npu, cuda and cpu]")
@click.option("--dtype", help="[default: the device's usual one]")
@torch.inference_mode()
def main(device: str | None, dtype: str | None) -> None:
    try:
        target = open_target(Options.of(device=device, dtype=dtype))
    except NpuTtsError as error:
        raise click.UsageError(str(error)) from None
    unit = "Device kernels" if in_dry_run() else "Microseconds"
    for columns, rows in (
        (("Operator", "Size", "Triton", "Without"), kernel_rows(target)),
        (("Matrix", "Plain", "NZ", "int8"), matrix_rows(target)),
    ):
        table = Table(*columns, title=f"{unit} per call: {target.hardware}, {dtype_name(target.dtype)}")
        for row in rows:
            table.add_row(*row)
        if table.row_count:
            Console(markup=False).print(table)


if __name__ == "__main__":
    main()
