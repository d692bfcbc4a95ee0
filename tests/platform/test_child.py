import os
import signal
import subprocess
import time

import psutil
import pytest

from npu_tts.errors import InputError
from npu_tts.platform import child


def has_ended(pid):
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.01)
    return False


def test_run_gives_the_status_and_both_streams():
    assert child.run(["sh", "-c", "echo out; echo err >&2; exit 3"]) == (3, "out\nerr\n")


def test_a_command_that_runs_out_of_time_is_killed_with_its_descendants():
    status, output = child.run(["sh", "-c", "setsid sleep 60 & echo $!; wait"], 0.5)
    assert status is None and has_ended(int(output))


def test_what_a_finished_command_left_in_its_group_is_killed():
    status, output = child.run(["sh", "-c", "sleep 60 & echo $!"], 30)
    assert status == 0 and has_ended(int(output))


def test_a_missing_program_is_named():
    with pytest.raises(InputError, match="Cannot start no-such-program: No such file"):
        child.run(["no-such-program"])


def test_a_signal_is_passed_on_and_the_handlers_are_restored():
    before = signal.getsignal(signal.SIGTERM)
    with child.Child(["sleep", "60"], foreground=True, stdin=subprocess.DEVNULL) as sleeper:
        assert sleeper.wait_for(0.01) is None
        with child.handling_signals(sleeper.forward_signal):
            os.kill(os.getpid(), signal.SIGTERM)
            assert sleeper.wait_for(30) == -signal.SIGTERM
    assert (sleeper.shell_status, signal.getsignal(signal.SIGTERM)) == (143, before)
