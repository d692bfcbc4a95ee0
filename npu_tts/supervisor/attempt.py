"""One life of the server: started, proved by canaries, and watched until it ends."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from npu_tts.config import models
from npu_tts.errors import NpuTtsError, SynthesisError
from npu_tts.supervisor import canary
from npu_tts.supervisor.arguments import Endpoint
from npu_tts.supervisor.tree import GRACE_SECONDS, Tree

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_HEALTH_SECONDS = 5


@dataclass(frozen=True)
class Deadlines:
    start: float = 1800  # the download, the self-check and the captures included
    canary: float = 120  # the warm-up gets three times this


class Failure(NpuTtsError):
    def __init__(self, message: str, hung: bool = False, status: int | None = None) -> None:
        super().__init__(message)
        self.hung, self.status = hung, status


class _Stopped(Exception):
    """By a signal."""


class Attempt:
    def __init__(self, model_name: str, endpoint: Endpoint, deadlines: Deadlines) -> None:
        self._model_name, self._deadlines = model_name, deadlines
        self._client = canary.Client(endpoint)
        self._signals: list[int] = []

    def run(self, command: Sequence[str], environment: Mapping[str, str], on_ready: Callable[[], None]) -> int:
        """The exit status after a signal. Anything else is a Failure. Either way, no process is left."""
        with self._noting_signals():
            self._tree = Tree(command, environment)
            try:
                self._await("start", self._deadlines.start, lambda: self._client.health() == 200)
                self._prove()
                on_ready()
                self._watch()
            except _Stopped:
                return self._shut_down()
            except Failure as failure:
                logger.error("%s", failure)
                if failure.hung:
                    self._tree.abort_with_stacks()
                if self._signals:
                    return 128 + self._signals[0]
                raise
            finally:
                if left := self._tree.stop(grace=0):
                    raise NpuTtsError(f"The processes {left} cannot be killed. They may be stuck in the driver.")
        return 1

    @contextmanager
    def _noting_signals(self) -> Iterator[None]:
        numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT
        heeded = [number for number in numbers if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]
        before = {number: signal.signal(number, lambda number, _: self._signals.append(number)) for number in heeded}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _await(self, what: str, seconds: float, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while True:
            if self._signals:
                raise _Stopped
            if (status := self._tree.status) is not None:
                raise Failure(
                    f"The server ended with status {status} during its {what}. Its log is above.", status=status
                )
            if done():
                return
            if time.monotonic() > deadline:
                raise Failure(f"The server hangs: its {what} did not end within {seconds:g} s.", hung=True)
            time.sleep(_TICK_SECONDS)

    def _prove(self) -> None:
        for name, body in canary.requests(models.find(self._model_name)):  # by now it has been downloaded
            reply, started = _in_background(self._client.speak, body), time.monotonic()
            self._await(f"{name} request", self._deadlines.canary * (3 if name == "warm-up" else 1), reply.done)
            try:
                logger.info("Canary %s: %d samples in %.1f s.", name, reply.result(), time.monotonic() - started)
            except SynthesisError as error:
                raise Failure(f"The {name} request failed: {error}. The server's log is above.") from None

    def _watch(self) -> None:
        """vLLM-Omni's API outlives a dead stage, and says so on /health."""
        while True:
            due = time.monotonic() + _HEALTH_SECONDS
            self._await("service", 2 * _HEALTH_SECONDS, lambda due=due: time.monotonic() > due)  # type: ignore[misc]
            if self._client.health() == 503 and not self._signals:
                raise Failure("A stage of the server has died. Its log is above.")

    def _shut_down(self) -> int:
        """A second signal ends the wait."""
        self._tree.signal(self._signals[0])
        deadline = time.monotonic() + GRACE_SECONDS
        while self._tree.status is None and len(self._signals) == 1 and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)
        status = self._tree.status
        return 128 + self._signals[0] if status is None else status


def _in_background(function: Callable[..., int], *args: Any) -> "Future[int]":
    """In a daemon thread, which cannot hold up our exit."""
    future: Future[int] = Future()

    def call() -> None:
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future
