"""Compiles each Triton kernel with a vendor's compiler. It needs no card. Run it in the Triton environment.

For Ascend, it lowers Triton to Linalg and runs every BiShengIR pass, including the planning of on-chip memory. The last
stage, hivmc, is not published, so a kernel passes if it reaches that stage. For CUDA, it compiles to a cubin.
"""

import functools
import importlib.util
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cachetools
import click
from cases import cases

from npu_tts.ops.contract import Launch, dtype_name
from npu_tts.ops.triton.runners import source_of
from npu_tts.platform.chips import family_of, names, parse_chip

_ASCEND = [parse_chip(family).name for family in names(triton=True)]
_TYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "int64": "i64", "int32": "i32", "int8": "i8"}
_TYPES |= {"bool": "i1"}
# triton-ascend's own flags. Tuning mode makes an overflow an error, where the compiler would retry with fewer buffers.
_FLAGS = (
    *("--enable-auto-multi-buffer=true", "--enable-auto-bind-sub-block=true", "--enable-hfusion-compile=true"),
    *("--enable-hivm-compile=true", "--enable-triton-kernel-compile=true", "--enable-tuning-mode"),
    "--mlir-disable-threading",  # ours: for a kernel this small, threads only cost time
)


def signature(launch: Launch) -> tuple[dict[str, str], dict[str, Any]]:
    """The types of a launch's arguments, and the values of its constant ones, as Triton would find them."""
    types, constants = {}, dict[str, Any](launch.constants)
    for name, value in zip(source_of(launch).arg_names, (launch.work, *launch.args), strict=False):
        if value is None:
            constants[name] = None
        elif isinstance(value, int | float):
            types[name] = "i32" if isinstance(value, int) else "fp32"
        else:
            types[name] = f"*{_TYPES[dtype_name(value.dtype)]}"
    return types, constants


@cachetools.cached({}, lambda launch, soc: (launch.kernel, repr(signature(launch)), family_of(soc)))
def _linalg(launch: Launch, soc: str) -> str:
    from triton._C.libtriton import ir
    from triton.backends.ascend import compiler
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    backend = compiler.AscendBackend(GPUTarget("npu", soc, 0))
    options, context = backend.parse_options({}), ir.context()
    ir.load_dialects(context)
    source = ASTSource(source_of(launch), *signature(launch))
    module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
    metadata = dict(vars(options))
    return compiler.ttir_to_linalg(compiler.make_ttir(module, metadata, options), metadata, options, named_ops=True)


def ascend_fault(launch: Launch, soc: str) -> str | None:
    """Why Huawei's compiler refuses this launch; None if it does not."""
    try:
        linalg = _linalg(launch, soc)
    except subprocess.CalledProcessError as error:
        return f"no Linalg: {error.stderr.decode()[:1500]}"
    if re.search("Discrete|ExtractedLoad", linalg):
        return "a load or store that is not one block, which Ascend would take element by element"
    return _bishengir_fault(linalg, soc)


@functools.cache
def _bishengir_fault(linalg: str, soc: str) -> str | None:
    spec = importlib.util.find_spec("ascendnpuir")
    assert spec and spec.origin, "ascendnpu-ir is not installed"
    tools = Path(spec.origin).with_name("bin")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(linalg)
        done = subprocess.run(
            [tools / "bishengir-compile", "kernel.mlir", f"--target={soc}", *_FLAGS, "-o", "kernel"],
            capture_output=True,
            text=True,
            cwd=folder,
            env=os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"},
        )
    if overflow := re.search(r"(\w+) overflow, requires (\d+) bits while (\d+)", done.stderr):
        return f"{overflow[1]} overflow: {int(overflow[2]) >> 13} KiB of {int(overflow[3]) >> 13}"
    return None if not done.returncode or "External hivmc run fails" in done.stderr else done.stderr[:1500]


def cuda_fault(launch: Launch, architecture: str) -> str | None:
    import triton
    from triton.backends.compiler import GPUTarget

    types, constants = signature(launch)
    source = triton.compiler.ASTSource(source_of(launch), types | dict.fromkeys(constants, "constexpr"), constants)
    compiled = triton.compile(source, GPUTarget("cuda", int(architecture.removeprefix("sm_")), 32))
    return None if compiled.metadata.shared <= 96 << 10 else f"{compiled.metadata.shared} bytes of shared memory"


def verdicts(chip: str, dtypes: list[str] | None, only: tuple[str, ...]) -> Iterator[tuple[str, str | None]]:
    on_cuda = chip.startswith("sm_")
    hardware, name = ("cuda", chip) if on_cuda else (parse_chip(chip).family.name, parse_chip(chip).soc)
    for operator, implementation, case, call in cases(hardware, dtypes):
        if only and operator.name not in only:
            continue
        assert implementation.objection(call) is None, f"{operator.name}: {case} is outside the contract"
        launches = [implementation.kernel(*args) for args in operator.calls(call)]
        faults = ((cuda_fault if on_cuda else ascend_fault)(launch, name) for launch in launches)
        title = f"{chip:<7} {operator.name:<17}{dtype_name(call.dtype):<10}{case}, {len(launches)} variants"
        yield title, next(filter(None, faults), None)


@click.command(help=__doc__)
@click.option("--chip", "chips", multiple=True, default=_ASCEND, help="An Ascend chip, or a CUDA target: sm_90.")
@click.option("--dtype", "dtypes", multiple=True, type=click.Choice(["bfloat16", "float16", "float32"]))
@click.option("--operator", "only", multiple=True, help="Default: all.")
def main(chips: tuple[str, ...], dtypes: tuple[str, ...], only: tuple[str, ...]) -> None:
    faults: list[str | None] = []
    for chip in chips:
        before = len(faults)
        for title, fault in verdicts(chip, list(dtypes) or None, only):
            click.echo(f"FAIL  {title}: {fault}" if fault else f"ok    {title}")
            faults.append(fault)
        if len(faults) == before:
            raise click.UsageError(f"None of these Triton kernels supports {chip}, so there is nothing to check.")
    raise SystemExit(any(faults))


if __name__ == "__main__":
    main()
