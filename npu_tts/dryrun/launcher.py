"""Starts a command under the stand-in. Nothing outside that command's environment changes."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from npu_tts.dryrun import build, counters, faults, keyed_counts, transfer, wheels
from npu_tts.dryrun.budget import Budget
from npu_tts.dryrun.report import Reader, Report
from npu_tts.errors import InputError
from npu_tts.platform import child, host, outputs
from npu_tts.platform.child import Child, handling_signals
from npu_tts.platform.chips import Chip

_REFRESH_SECONDS = 0.25
_BOOT = Path(__file__).with_name("boot")


def _environment(libraries: Path, run: Path, chip: Chip, injected: Sequence[str]) -> dict[str, str]:
    def first_in(variable: str, folder: Path) -> str:
        return os.pathsep.join(filter(None, (str(folder), os.environ.get(variable))))

    return {
        # Computing values makes many large temporary tensors. With these, glibc reuses their pages.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
        "THP_MEM_ALLOC_ENABLE": "1",  # torch asks for huge pages, so a larger tensor takes far fewer page faults
        **{name: value for name, value in os.environ.items() if name != "TORCH_DEVICE_BACKEND_AUTOLOAD"},
        "LD_LIBRARY_PATH": first_in("LD_LIBRARY_PATH", libraries),
        "PYTHONPATH": first_in("PYTHONPATH", _BOOT),
        host.DRY_RUN_VARIABLE: str(run),
        "NPU_TTS_DRY_RUN_SOC": chip.soc,
        "NPU_TTS_DRY_RUN_GIB": str(chip.memory_gib),
        host.FAULTS_VARIABLE: ",".join(injected),
        # An operator must reach the runtime on the thread that called it, and its memory must be plain blocks.
        "TASK_QUEUE_ENABLE": "0",
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:False",
    }


def _options(steps: Sequence[str], cuda: bool | None) -> dict[str, str]:
    for step in steps:
        if not re.fullmatch(r"\w+(\.\w+)*", step):
            raise InputError(f"{step!r} is not a step. Name a function, Class.method, or the class of a module.")
    return {keyed_counts.STEPS_VARIABLE: " ".join(dict.fromkeys(steps))} | (
        {} if cuda is None else {transfer.VARIABLE: f"{cuda:d}"}
    )


def _is_a_report(path: Path) -> bool:
    """Any earlier report may be replaced, because its command can write it again."""
    with suppress(ValueError, RecursionError, TypeError):
        return outputs.holds('"host_launches"', path) and {"version", "chip", "findings"} <= {
            *json.loads(path.read_bytes())
        }
    return False


def _files_named_in(command: Sequence[str]) -> list[str | None]:
    return [shutil.which(command[0]), *command[1:], *(word.partition("=")[2] for word in command)]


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
    """Returns the command's exit status and its report. The `report` file is kept current while the command runs."""
    injected = [*filter(None, os.environ.get(host.FAULTS_VARIABLE, "").split(",")), *injected]
    for fault in injected:
        faults.parse(fault)
    if host.has_card():
        raise InputError("This host has an Ascend card, which the dry run would hide. Run the command by itself.")
    if report and not os.access(report if report.exists() else report.absolute().parent, os.W_OK):
        raise InputError(f"The report {report} cannot be written. Name a file in a folder that exists.")
    if report:
        outputs.guard(report, _is_a_report, force, _files_named_in(command))
    live = report.resolve() if report and (report.is_file() or not report.exists()) else None
    wheel = build.libraries_for(command[0])
    libraries = build.stand_in(wheel)
    options = _options(steps, cuda) | {wheels.VARIABLE: str(wheel)}
    with tempfile.TemporaryDirectory(prefix="npu-tts-") as folder:
        counters.create(Path(folder), (libraries / build.KERNEL_LIST).read_text().split())
        reader, written = Reader(Path(folder), chip.name, budgets), None
        variables = _environment(libraries, Path(folder), chip, injected) | options
        with Child(command, foreground=True, env=variables) as process, handling_signals(process.forward_signal):
            while process.returncode is None:
                if live and (current := reader.read()) != written:
                    current.write(live)
                    written = current
                process.wait_for(_REFRESH_SECONDS)
        totals = reader.read()
    if report:
        totals.write(live or report)
    return process.shell_status or 0, totals


def run_without_values(command: Sequence[str], chip: Chip, given: dict[str, str]) -> tuple[int | None, str]:
    """Returns the command's exit status and its output. It gets the `given` variables, and never sees a real CANN."""
    libraries = build.stand_in()
    with tempfile.TemporaryDirectory(prefix="npu-tts-") as folder:
        counters.create(Path(folder), (libraries / build.KERNEL_LIST).read_text().split())
        variables = _environment(libraries, Path(folder), chip, ()) | given | {counters.NO_VALUES_VARIABLE: "1"}
        variables["PYTHONPATH"] = os.pathsep.join([str(_BOOT), variables["PYTHONPATH"]])
        searched = variables["LD_LIBRARY_PATH"].split(os.pathsep)[1:]
        others = [entry for entry in searched if "ascend" not in entry.lower() and "cann" not in entry.lower()]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join([str(libraries), *others])
        return child.run(command, env={name: value for name, value in variables.items() if "ASCEND" not in name})
