"""Runs the trials in a child process, watches its progress, and ends it whatever happens."""

import logging
import math
import os
import pickle
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from npu_tts.engine.selfcheck.journal import COMPILING, STARTING, UNKNOWN, Entry, last_entry
from npu_tts.engine.spec import EngineSpec
from npu_tts.ops.policy import FastPathPolicy
from npu_tts.platform.child import Child
from npu_tts.platform.host import UNCOUNTED_VARIABLE

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_REPORT_SECONDS = 5  # a first start takes minutes, and silence would look like a hang
_COMPILE_SECONDS = 3600
_START_SECONDS = 300  # at least: importing torch is not a trial, and it is slow on a network disk


def report_progress(message: str) -> None:
    """A program that has set up no logging shows only warnings, and its user needs to see this too."""
    logger.log(logging.INFO if logger.hasHandlers() else logging.WARNING, "%s", message)


def run_trials(
    spec: EngineSpec, known: FastPathPolicy, deadline: float, log: Path, seconds: float | None = None
) -> Entry:
    """Returns the child's last entry. If the child wrote no outcome, that is "hung", "killed" or "died".

    `deadline` is for each trial, and `seconds` for all of them.

    This does not use multiprocessing: a vLLM worker is a daemon, which may have no children there, and `spawn` would
    run the user's script again.
    """
    with tempfile.TemporaryDirectory(prefix="npu-tts-") as scratch, log.open("ab") as output:
        spec_file, journal = Path(scratch, "spec"), Path(scratch, "journal")
        spec_file.write_bytes(pickle.dumps((spec, known)))
        journal.touch()
        command = [
            sys.executable,
            "-X",
            "faulthandler",
            "-m",
            "npu_tts.engine.selfcheck",
            *map(str, (os.getpid(), spec_file, journal)),
        ]
        # The child must import the same modules as we do, and none from the current folder.
        variables = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1", UNCOUNTED_VARIABLE: scratch}
        with Child(command, env=os.environ | variables, stdout=output, stderr=output) as child:
            status = _watch(child, journal, deadline, math.inf if seconds is None else seconds)
        entry = last_entry(journal)
    if entry.outcome:
        return entry
    if status is None:
        return replace(entry, outcome="hung", message=f"{_deadline_of(entry, deadline):g} s")
    cause = str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"
    return replace(entry, outcome="killed" if -status in (signal.SIGKILL, signal.SIGTERM) else "died", message=cause)


def _deadline_of(entry: Entry, deadline: float) -> float:
    if entry.path == COMPILING:
        return max(deadline, _COMPILE_SECONDS)
    return max(deadline, _START_SECONDS) if entry.path == STARTING else deadline


def _watch(child: Child, journal: Path, deadline: float, seconds: float) -> int | None:
    """Returns the exit status, or None once the journal has not grown for too long."""
    size, started = 0, time.monotonic()
    grew = reported = started
    while child.wait_for(_POLL_SECONDS) is None:
        if (now := time.monotonic()) - reported >= _REPORT_SECONDS:
            entry, reported = last_entry(journal), now
            doing = entry.doing if entry.path in (UNKNOWN, STARTING) else f"{entry.path} is {entry.doing}"
            report_progress(f"Self-check, {now - started:.0f} s: {doing}. Trials passed: {entry.passed}.")
        if now - started > seconds:
            return None
        if (new_size := journal.stat().st_size) != size:
            size, grew = new_size, now
        elif now - grew > deadline and now - grew > _deadline_of(last_entry(journal), deadline):
            return None
    return child.returncode
