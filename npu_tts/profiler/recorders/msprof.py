"""Records any command under CANN's msprof."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from npu_tts.errors import InputError, NpuTtsError
from npu_tts.platform import child
from npu_tts.platform.outputs import whole_file
from npu_tts.profiler.readers.layout import captures_in, is_parsed
from npu_tts.tracing import notes
from npu_tts.tracing.ranges import MSPROF_VARIABLE

OPTIONS = ("--task-time=l1", "--runtime-api=on", "--aicpu=on", "--msproftx=on")
_LAUNCHER = "command.sh"


def record(command: Sequence[str], output: Path, delay: int | None, duration: int | None) -> list[Path]:
    """Returns a capture for each process that used the device. `delay` and `duration` are in seconds."""
    if not (msprof := shutil.which("msprof")):
        raise InputError("msprof is not on the PATH. It comes with CANN's toolkit: source its set_env.sh.")
    if not shutil.which(command[0]):
        raise InputError(f"There is no command {command[0]!r} to run under msprof.")
    if not all(re.fullmatch(r"[\w@%+=:,./-]+", word, re.ASCII) for word in command):
        # msprof joins the command and splits it at spaces again, and refuses many characters.
        with whole_file(output / _LAUNCHER) as file:
            file.write(os.fsencode(f"exec {shlex.join(command)}\n"))
        command = ["bash", str(output / _LAUNCHER)]
    window = [f"--{name}={value}" for name, value in (("delay", delay), ("duration", duration)) if value]
    status, _ = child.run(
        [msprof, f"--output={output}", *OPTIONS, *window, *command],
        env=os.environ | {MSPROF_VARIABLE: str(output)},
        foreground=True,
        stdout=sys.stderr,
        stderr=None,
    )
    if status:
        raise NpuTtsError(f"msprof or the command failed with status {status}. What it left is in {output}.")
    captures = [capture for capture in captures_in(output) if any(capture.glob("device_*"))]
    if not captures:
        raise NpuTtsError(f"msprof recorded no device in {output}. Did the command use one, after any --delay?")
    for capture in captures:
        if not is_parsed(capture):  # as with --delay or --duration
            child.run([msprof, "--export=on", f"--output={capture}"], stdout=sys.stderr, stderr=None)
        if (output / notes.FILE).exists():
            shutil.copy(output / notes.FILE, capture)
    return captures
