"""Starts a command under the stand-in. Nothing outside that command's environment changes."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from npu_tts.dryrun import build, faults, transfer, wheels
from npu_tts.dryrun.budget import Budget
from npu_tts.dryrun.report import STEPS_VARIABLE, Report, Tally
from npu_tts.errors import InputError
from npu_tts.platform import host, outputs
from npu_tts.platform.chips import Chip

_REFRESH_SECONDS = 0.25


def _environment(libraries: Path, run: Path, chip: Chip, injected: Sequence[str]) -> dict[str, str]:
    def first_in(variable: str, folder: Path) -> str:
        return os.pathsep.join(filter(None, (str(folder), os.environ.get(variable))))

    return {
        **{name: value for name, value in os.environ.items() if name != "TORCH_DEVICE_BACKEND_AUTOLOAD"},
        "LD_LIBRARY_PATH": first_in("LD_LIBRARY_PATH", libraries),
        "PYTHONPATH": first_in("PYTHONPATH", Path(__file__).with_name("boot")),
        host.DRY_RUN_VARIABLE: str(run),
        "NPU_TTS_DRY_RUN_SOC": chip.soc,
        "NPU_TTS_DRY_RUN_GIB": str(chip.memory_gib),
        faults.VARIABLE: ",".join(injected),
        # An operator must reach the runtime on the thread that called it, and its memory must be plain blocks.
        "TASK_QUEUE_ENABLE": "0",
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:False",
    }


def _options(steps: Sequence[str], cuda: bool | None) -> dict[str, str]:
    for step in steps:
        if not re.fullmatch(r"\w+(\.\w+)*", step):
            raise InputError(f"{step!r} is not a step. Name a function, Class.method, or the class of a module.")
    return {STEPS_VARIABLE: " ".join(dict.fromkeys(steps))} | ({} if cuda is None else {transfer.VARIABLE: f"{cuda:d}"})


def _is_a_report(path: Path) -> bool:
    """Any earlier report may go: running its command again gives it back."""
    with suppress(ValueError, RecursionError, TypeError):
        return outputs.holds('"host_launches"', path) and {"version", "chip", "findings"} <= {
            *json.loads(path.read_bytes())
        }
    return False


def _files_named_in(command: Sequence[str]) -> list[str | None]:
    return [shutil.which(command[0]), *command[1:], *(word.partition("=")[2] for word in command)]


@contextmanager
def _signals_go_to(child: subprocess.Popen[bytes]) -> Iterator[None]:
    def forward(number: int, _: object) -> None:
        try:
            shares_terminal = os.tcgetpgrp(0) == os.getpgrp()
        except OSError:
            shares_terminal = False
        if number != signal.SIGINT or not shares_terminal:  # the terminal has sent Ctrl-C to both of us
            child.send_signal(number)

    before = {number: signal.signal(number, forward) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def run(
    command: Sequence[str],
    chip: Chip,
    report: Path | None = None,
    injected: Sequence[str] = (),
    *,
    steps: Sequence[str] = (),
    budgets: Sequence[Budget] = (),
    cuda: bool | None = None,
    force: bool = False,
) -> tuple[int, Report]:
    """The command's exit status and totals. A `report` file is kept current meanwhile, so a server can be watched."""
    injected = [*filter(None, os.environ.get(faults.VARIABLE, "").split(",")), *injected]
    for fault in injected:
        faults.parse(fault)
    if host.has_card():
        raise InputError("This host has an Ascend card, which the dry run would hide. Run the command by itself.")
    if report and not os.access(report if report.exists() else report.absolute().parent, os.W_OK):
        raise InputError(f"The report {report} cannot be written. Name a file in a folder that exists.")
    if report:
        outputs.guard(report, _is_a_report, force, _files_named_in(command))
    live = report.resolve() if report and (report.is_file() or not report.exists()) else None
    wheel = wheels.libraries_for(command[0])
    libraries = build.stand_in(wheel)
    options = _options(steps, cuda) | {wheels.VARIABLE: str(wheel)}
    with tempfile.TemporaryDirectory(prefix="npu-tts-") as folder:
        tally = Tally.create(Path(folder), chip.name, (libraries / build.KERNEL_LIST).read_text().split())
        try:
            child = subprocess.Popen(command, env=_environment(libraries, Path(folder), chip, injected) | options)
        except OSError as error:
            raise InputError(f"Cannot start {command[0]}: {error.strerror}.") from None
        with child, _signals_go_to(child):
            written = None
            while child.returncode is None:
                if live and (current := tally.read(budgets)) != written:
                    current.write(live)
                    written = current
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_REFRESH_SECONDS)
        totals = tally.read(budgets)
    if report:
        totals.write(live or report)
    return (child.returncode if child.returncode >= 0 else 128 - child.returncode), totals
