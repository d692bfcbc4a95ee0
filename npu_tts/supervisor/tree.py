"""A server and every process that comes of it."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

GRACE_SECONDS = 30
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36  # prctl(2)


class Tree:
    """This process adopts whatever the server orphans, so its descendants are the whole tree, however they detach."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        prctl = ctypes.CDLL(None).prctl
        prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._others = psutil.Process().children(recursive=True)
        self._server = subprocess.Popen(
            command,
            env={**environment, "PYTHONFAULTHANDLER": "1"},
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,  # its log is not our result
            start_new_session=True,  # a Ctrl-C reaches it once, through us
            preexec_fn=lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM, 0, 0, 0),
        )

    @property
    def status(self) -> int | None:
        """The server's exit status, as a shell gives it. None while it runs."""
        code = self._server.poll()
        return code if code is None or code >= 0 else 128 - code

    def signal(self, number: int) -> None:
        self._server.send_signal(number)

    def _members(self) -> list[psutil.Process]:
        """The youngest first."""
        return [each for each in reversed(psutil.Process().children(recursive=True)) if each not in self._others]

    def abort_with_stacks(self) -> None:
        """Python's fault handler prints each thread's stack, also where the thread is stuck in a driver's call."""
        for member in self._members():
            with suppress(psutil.Error):
                if member.status() == psutil.STATUS_ZOMBIE or "resource_tracker" in " ".join(member.cmdline()):
                    continue
                os.write(2, f"\nThe stacks of {member.name()} (pid {member.pid}):\n".encode())
                member.rlimit(resource.RLIMIT_CORE, (0, 0))
                member.send_signal(signal.SIGABRT)
                member.resume()
                deadline = time.monotonic() + 2
                while member.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.02)

    def stop(self, grace: float = GRACE_SECONDS) -> list[int]:
        """Give the server `grace` seconds to end, then kill what is left. Returns the pids that would not go."""
        with suppress(subprocess.TimeoutExpired):
            self._server.wait(grace)
        deadline = time.monotonic() + 10
        while (members := self._members()) and time.monotonic() < deadline:
            for member in members:
                with suppress(psutil.Error):
                    member.kill()
            self._server.poll()
            psutil.wait_procs([member for member in members if member.pid != self._server.pid], 0.1)
            time.sleep(0.02)
        return [member.pid for member in members]
