"""Runs the trials in a process of its own, and ends that process whatever happens in it."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from npu_tts.dryrun.report import counted_apart
from npu_tts.engine.selfcheck.journal import STARTING, Entry, last_entry
from npu_tts.engine.selfcheck.progress import Progress
from npu_tts.engine.selfcheck.spec import EngineSpec
from npu_tts.errors import NpuTtsError
from npu_tts.ops.policy import FastPathPolicy

# Not multiprocessing: a vLLM worker is a daemon, which may have no children, and `spawn` would rerun a user's script.
# prctl(PR_SET_PDEATHSIG, SIGKILL) keeps a hung child from holding the card after its parent is killed.
_PROGRAM = """
import ctypes, json, os, sys
if sys.platform == "linux":
    ctypes.CDLL(None).prctl(1, 9)
parent, sys.path[:], *files = json.loads(sys.argv[1])
if os.getppid() == parent:
    from npu_tts.platform.host import hide_unusable_torch_npu
    hide_unusable_torch_npu()
    from npu_tts.engine.selfcheck.trials import main
    main(*files)
"""
_POLL_SECONDS = 0.1
_START_SECONDS = 300  # at least: importing torch is no trial, and a network disk makes it slow
_EXIT_SECONDS = 60


def run_trials(spec: EngineSpec, known: FastPathPolicy, deadline: float, log: Path) -> Entry:
    """The child's last entry. To its own outcomes this adds "hung", "killed" and "died". Its output goes to `log`."""
    with tempfile.TemporaryDirectory(prefix="npu-tts-") as scratch, log.open("ab") as output:
        spec_file, journal = Path(scratch, "spec"), Path(scratch, "journal")
        spec_file.write_bytes(pickle.dumps((spec, known)))
        journal.touch()
        arguments = json.dumps([os.getpid(), sys.path, spec_file, journal], default=str)
        child = subprocess.Popen(
            [sys.executable, "-X", "faulthandler", "-c", _PROGRAM, arguments],
            env=os.environ | counted_apart(Path(scratch)),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = _watch(child, journal, deadline)
        finally:
            _end(child)
        entry = last_entry(journal)
    if entry.outcome:
        return entry
    if status is None:
        return replace(entry, outcome="hung", message=f"{_patience(entry, deadline):g} s")
    cause = str(signal.strsignal(-status)) if status < 0 else f"exit status {status}"
    return replace(entry, outcome="killed" if -status in (signal.SIGKILL, signal.SIGTERM) else "died", message=cause)


def _patience(entry: Entry, deadline: float) -> float:
    return max(deadline, _START_SECONDS) if entry.path == STARTING else deadline


def _watch(child: subprocess.Popen[bytes], journal: Path, deadline: float) -> int | None:
    """The exit status, or None once the journal has stood still for too long."""
    size, since, progress = 0, time.monotonic(), Progress()
    while child.poll() is None:
        if progress.due:
            progress.show(last_entry(journal))
        if (now := journal.stat().st_size) != size:
            size, since = now, time.monotonic()
        elif (still := time.monotonic() - since) > deadline and still > _patience(last_entry(journal), deadline):
            return None
        time.sleep(_POLL_SECONDS)
    return child.returncode


def _end(child: subprocess.Popen[bytes]) -> None:
    """Its group too, which may hold a compiler. The card's memory is free only once the child has gone."""
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    try:
        child.wait(_EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        raise NpuTtsError(
            f"The self-check's process {child.pid} is stuck in the driver and cannot be killed. Reset the card."
        ) from None
