"""Lets a stage finish its requests when a signal goes to the whole server, as from Ctrl-C or systemd."""

import os
import signal
import threading
import time
from typing import Any

_IDLE_SECONDS = 1.0  # the time for the last audio to leave the process


class DeferredSignals:
    """Delays vLLM-Omni's signal handler, which ends the stage, until the stage is idle or a second signal comes.

    The API server sends that second signal when it has drained.
    """

    def __init__(self) -> None:
        self._parent, self._last_step, self._deferred = os.getppid(), time.monotonic(), False
        self._stock: dict[int, Any] = {}
        self._busy = False

    def note_step(self, busy: bool) -> None:
        """vLLM takes one empty step after the last request has ended."""
        self._busy, self._last_step = busy, time.monotonic()
        if not self._stock:  # upstream sets its handlers once the model is loaded
            self._stock = {number: signal.signal(number, self._handle) for number in (signal.SIGTERM, signal.SIGINT)}

    def _may_stop(self) -> bool:
        idle = not self._busy and time.monotonic() - self._last_step > _IDLE_SECONDS
        return idle or os.getppid() != self._parent

    def _handle(self, number: int, frame: Any) -> None:
        if self._deferred or self._may_stop():
            signal.signal(number, self._stock[number])
            signal.raise_signal(number)
        else:
            self._deferred = True
            threading.Thread(target=self._signal_when_idle, args=(number,), daemon=True).start()

    def _signal_when_idle(self, number: int) -> None:
        while not self._may_stop():
            time.sleep(_IDLE_SECONDS / 10)
        signal.pthread_kill(threading.main_thread().ident or 0, number)
