"""Compares npu-tts with other programs: `python -m benchmarks`, in the repository's root. See docs/benchmarks.md."""

import importlib.machinery
import logging
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import datetime, timezone
from pathlib import Path

import click

from benchmarks import piper_cpu, tables
from benchmarks.comparison import Comparison
from benchmarks.contenders import SERVED
from benchmarks.parts import MODELS, PARTS, TITLES, Part
from benchmarks.process import ROOT, ContenderProcess, Environment
from npu_tts.bench.result import check_writable, write
from npu_tts.bench.traces import Json
from npu_tts.errors import InputError, NpuTtsError
from npu_tts.platform import child, outputs
from npu_tts.platform.host import has_card, hide_unusable_torch_npu
from npu_tts.tracing import facts

logger = logging.getLogger("benchmarks")

FORMAT_VERSION = 1
PIPER = "piper"  # it has no token loop, so it has a method of its own
GPU_MINUTES, OTHER_MINUTES = 9.5, 30.0  # 9.5 leaves time to shut down within ten minutes

_FOLDER = click.Path(file_okay=False, path_type=Path)
Contenders = dict[str, list[str]]  # by model, its contenders


def _has_gpu() -> bool:
    hide_unusable_torch_npu()
    import torch

    return torch.cuda.is_available()


def _check(part: Part, selection: Contenders, env: Environment) -> None:
    """Checks now what would otherwise fail after minutes."""
    if part.device == "cuda" and not _has_gpu():
        raise InputError("The GPU part needs a CUDA GPU and a CUDA build of torch, and this process sees none.")
    if part.device == "npu" and has_card():
        raise InputError("The host part is a dry run, which a host with a card refuses. Use --part cpu.")
    for model, name in ((model, name) for model, names in selection.items() for name in names):
        package = "faster_qwen3_tts" if name == "faster" else "qwen_tts" if model == "qwen" else "voxcpm"
        if name in SERVED and not (env.serving_env / "bin" / "vllm").exists():
            raise InputError(f"{env.serving_env} has no vllm. Run `make serving-env`, or --skip {name}.")
        search = [str(env.faster_packages), *sys.path] if name == "faster" else sys.path
        if not name.startswith("ours") and not importlib.machinery.PathFinder.find_spec(package, search):
            raise InputError(f"{package} is not installed: see docs/benchmarks.md, or --skip {name}.")


def _checkpoints(part: Part, models: Iterable[str], env: Environment, deadline: float) -> dict[str, Path]:
    """Makes, in parallel, random checkpoints whose speech never ends by itself."""

    def make(model: str) -> Path:
        folder = env.scratch / f"{model}-{part.size}"
        flags = "make-checkpoint", MODELS[model].release, str(folder), "--size", part.size, "--frames", "0"
        if not folder.exists():
            left = deadline - time.monotonic()
            status, output = child.run([sys.executable, "-m", "npu_tts", *flags], left, foreground=True, cwd=ROOT)
            if status != 0:
                raise NpuTtsError(f"The checkpoint of {model} was not made: {output[-2000:] or 'the time ran out.'}")
        return folder

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(models, pool.map(make, models), strict=True))


def compare(part: Part, selection: Contenders, env: Environment, rounds: int, deadline: float) -> Iterator[Json]:
    """Yields records by model and contender. For the GPU all models start at once, so that they compile at once."""
    folders = _checkpoints(part, selection, env, deadline)
    for models in [list(selection)] if part.name == "gpu" else [[model] for model in selection]:
        logger.info("%s: %s", part.name, "; ".join(f"{model} with {', '.join(selection[model])}" for model in models))
        with ExitStack() as stack:
            processes = [
                stack.enter_context(closing(ContenderProcess(name, model, part, folders[model], env)))
                for model in models
                for name in selection[model]
            ]
            comparison = Comparison(part, processes, deadline)
            comparison.run(rounds)
        yield {
            model: {e.name: record for e, record in comparison.records.items() if e.model == model} for model in models
        }


@click.command(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.option("--part", "parts", type=click.Choice(list(PARTS)), multiple=True, help="[default: gpu, or the others]")
@click.option("--model", "models", type=click.Choice([*MODELS, PIPER]), multiple=True, help="[default: all]")
@click.option("--skip", type=click.Choice([name for name in TITLES if name != "ours"]), multiple=True)
@click.option("--rounds", type=click.IntRange(1), default=5)
@click.option("--threads", type=click.IntRange(1), default=1, help="The threads of each contender.")
@click.option(
    "--minutes",
    type=click.IntRange(1, 1440),
    help=f"The time limit. [default: {GPU_MINUTES} for gpu, else {OTHER_MINUTES:g}]",
)
@click.option("--serving-env", type=_FOLDER, envvar="SERVING_ENV", default=ROOT / ".venv-serving", show_default=False)
@click.option("--faster-packages", type=_FOLDER, default=ROOT / ".venv-faster", show_default=False)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Keep every run here, as JSON.")
@click.option("--force", is_flag=True, help=outputs.FORCE_HELP)
def main(
    parts: tuple[str, ...],
    models: tuple[str, ...],
    skip: tuple[str, ...],
    rounds: int,
    threads: int,
    minutes: int | None,
    serving_env: Path,
    faster_packages: Path,
    output: Path | None,
    force: bool,
) -> None:
    """Compare npu-tts with the reference implementations, stock vLLM-Omni, faster-qwen3-tts and piper-tts.

    With a CUDA GPU it runs the gpu part. With none it runs host (launch counts and host time) and cpu.
    """
    started = time.monotonic()
    parts = parts or (("gpu",) if _has_gpu() else ("host", "cpu"))
    deadline = started + 60 * (minutes or (GPU_MINUTES if parts == ("gpu",) else OTHER_MINUTES))
    if PIPER in models and "cpu" not in parts:
        raise InputError("Piper is compared on the CPU alone. Add --part cpu.")
    with_piper = "cpu" in parts and (PIPER in models or not models)
    looping = [model for model in models or MODELS if model != PIPER]
    selections = {
        part: {model: [n for n in part.contenders(MODELS[model]) if n not in skip] for model in looping}
        for part in map(PARTS.__getitem__, parts if looping else ())
    }
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    result: Json = {"version": FORMAT_VERSION, "started": now, "host": facts.of_host(), "threads": threads, "parts": {}}
    with tempfile.TemporaryDirectory(prefix="npu-tts-") as scratch:
        env = Environment(Path(scratch), serving_env.absolute(), faster_packages.absolute(), threads)
        for part, selection in selections.items():
            _check(part, selection, env)
        if output:
            check_writable(output)
            result["request"] = outputs.stamp(parts, models, skip, rounds, threads)
            outputs.guard(output, lambda old: outputs.holds(result["request"], old), force)
        try:
            for part, selection in selections.items():
                for records in compare(part, selection, env, rounds, deadline):
                    result["parts"].setdefault(part.name, {}).update(records)
                    if output:
                        write(result, output)
            if with_piper:
                logger.info("cpu: Piper with onnxruntime")
                result[PIPER] = piper_cpu.measure(rounds, threads)
                if output:
                    write(result, output)
        finally:
            click.echo(f"{tables.render(result)}\n\n{piper_cpu.render(result) if PIPER in result else ''}".strip())
    logger.info("Done in %.0f s.%s", time.monotonic() - started, "" if "gpu" in parts else " The gpu part was not run.")
    if any(r["error"] for part in result["parts"].values() for records in part.values() for r in records.values()):
        raise NpuTtsError("Some contenders failed. Their causes are above.")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the contenders' processes are closed
    try:
        main(prog_name="python -m benchmarks")
    except NpuTtsError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
