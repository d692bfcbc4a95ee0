"""Runs a child process: starts it, waits for it with a deadline, passes signals on, and ends all that it started."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from npu_tts.errors import InputError, NpuTtsError

if TYPE_CHECKING:  # the dry run imports this module in Pythons that have only the standard library
    import psutil

Command = Sequence[str | os.PathLike[str]]

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _descendants(pid: int | None = None) -> "list[psutil.Process]":
    """A process, by default this one, and its descendants. The youngest comes first."""
    import psutil

    return [*psutil.Process(pid).children(recursive=True)[::-1], psutil.Process(pid)]


def end_with_parent(number: int = signal.SIGKILL) -> None:
    """Call it in a child. The child then gets this signal when its parent ends, even if the parent was killed."""
    _prctl(_PR_SET_PDEATHSIG, number)


@contextmanager
def handling_signals(handle: Callable[[int], object], *more: int) -> Iterator[None]:
    """In this block SIGINT, SIGTERM, SIGHUP and `more` only call `handle`. Under nohup, SIGHUP stays ignored."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    numbers = signal.SIGINT, signal.SIGTERM, *hangup, *more
    before = {number: signal.signal(number, lambda number, _: handle(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Child(subprocess.Popen[bytes]):
    """A `Popen` that takes the same keywords. At the end of a `with` block, its whole tree of processes is killed.

    By default the child has a session of its own and no stdin, so a Ctrl-C at the terminal does not reach it.
    A `foreground` child shares our terminal and stdin, and what it leaves running when it ends is left alone.
    With `adopt_orphans` the tree also holds processes that have left the session and lost their parent. This
    process then stays a subreaper, and must start no other child until this one has ended.
    """

    def __init__(
        self, command: Command, *, foreground: bool = False, adopt_orphans: bool = False, **options: Any
    ) -> None:
        self._has_group = not foreground
        self._earlier = _descendants() if adopt_orphans else None
        if adopt_orphans:
            _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        if not foreground:
            options = {"stdin": subprocess.DEVNULL, "start_new_session": True} | options
        try:
            super().__init__(command, **options)
        except OSError as error:
            raise InputError(f"Cannot start {command[0]}: {error.strerror}.") from None

    def __exit__(self, *exception: Any) -> None:
        if stuck := self.kill_tree():
            raise NpuTtsError(
                f"The processes {stuck} cannot be killed. They may be stuck in the driver: reset the card."
            )
        super().__exit__(*exception)

    @property
    def shell_status(self) -> int | None:
        """The exit status as a shell reports it, which is 128 + N after signal N. It is None while the child runs."""
        code = self.poll()
        return code if code is None or code >= 0 else 128 - code

    def wait_for(self, seconds: float | None) -> int | None:
        """The return code, or None if the child still runs after `seconds`."""
        with suppress(subprocess.TimeoutExpired):
            self.wait(seconds)
        return self.returncode

    def forward_signal(self, number: int) -> None:
        """A handler for `handling_signals`. It skips a Ctrl-C that the terminal has sent to the child too."""
        with suppress(OSError):  # there is no terminal
            if number == signal.SIGINT and os.tcgetpgrp(0) == os.getpgid(self.pid):
                return
        self.send_signal(number)

    def tree(self) -> "list[psutil.Process]":
        """The child and its descendants, the youngest first."""
        if self._earlier is not None:
            return [each for each in _descendants() if each not in self._earlier]
        return _descendants(self.pid) if self.poll() is None else []

    def kill_tree(self, seconds: float = 60) -> list[int]:
        """Returns the ids of the processes that are still there after `seconds`. A stuck driver can hold them."""
        deadline, members = time.monotonic() + seconds, self.tree()
        if self._has_group:
            self._has_group = False  # later, its id may belong to another process
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        while members and time.monotonic() < deadline:
            for member in members:
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(member.pid, signal.SIGKILL)
            self.wait_for(0.1)
            for orphan in (member.pid for member in members if member.pid != self.pid):
                with suppress(ChildProcessError):  # only an adopted process is ours to wait for
                    os.waitpid(orphan, os.WNOHANG)
            time.sleep(0.01)
            members = self.tree()
        return [member.pid for member in members]


def run(command: Command, seconds: float | None = None, **options: Any) -> tuple[int | None, str]:
    """The return code of a command, and its stdout and stderr together. The code is None if it ran out of time."""
    with tempfile.TemporaryFile() as output:  # a pipe would stay open in any process that the command left behind
        options = {"stdout": output, "stderr": output} | options
        child = Child(command, **options)
        try:
            code = child.wait_for(seconds)
        finally:
            child.kill_tree(1)
        output.seek(0)
        return code, output.read().decode(errors="replace")
