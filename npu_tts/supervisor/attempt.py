"""One run of the server: it is started, checked with canary requests, and watched until it ends."""

import logging
import os
import resource
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import httpx
import psutil

from npu_tts.config.models import Model
from npu_tts.config.omni.flags import DRAIN_SECONDS
from npu_tts.errors import NpuTtsError, SynthesisError
from npu_tts.platform.child import Child, end_with_parent, handling_signals
from npu_tts.platform.speech_client import Refused, SpeechClient
from npu_tts.platform.variables import READY_FILE_VARIABLE
from npu_tts.supervisor import canary
from npu_tts.supervisor.arguments import Endpoint

logger = logging.getLogger(__name__)

GRACE_SECONDS = 30  # how long the server may take to end after its drain
_TICK_SECONDS = 0.2
_HEALTH_SECONDS = 5
_SILENCE_SECONDS = 60  # how long /health may take, unless the canary's deadline is shorter
_DRAINING = "shutting down"  # /health says this, with status 503, once the server has got a signal
_TRIES = 2  # with sampling, even a good model sometimes fails to stop
_UNSUITABLE = 400, 422  # the statuses for a kind of request that the model does not take

T = TypeVar("T")


@dataclass(frozen=True)
class Deadlines:
    start: float = 1800  # it includes the download, the self-check and graph capture
    canary: float = 120  # the warm-up gets three times this
    drain: float = DRAIN_SECONDS  # the time that the server gives running requests after a signal


class Failure(NpuTtsError):
    def __init__(self, message: str, hung: bool = False, status: int | None = None) -> None:
        super().__init__(message)
        self.hung, self.status = hung, status


class _Stopped(Exception):
    """This process got a signal."""


class Attempt:
    def __init__(
        self, find_model: Callable[[], Model | None], endpoint: Endpoint, deadlines: Deadlines, replicas: int = 1
    ) -> None:
        """`find_model` is called when the server is up, because by then the model has been downloaded."""
        self._find_model, self._deadlines, self._replicas = find_model, deadlines, replicas
        # We started this server, so its certificate need not name the address at which we reach it.
        transport = httpx.HTTPTransport(uds=endpoint.socket_path, verify=False)
        self._client = SpeechClient(endpoint.url, endpoint.api_key, transport=transport, verify=False)
        self._checker = canary.Checker(self._client)
        self._signals: list[int] = []

    def run(self, command: Sequence[str], environment: Mapping[str, str], on_ready: Callable[[bool], None]) -> int:
        """Returns the exit status after a signal, and raises Failure after any other end. No process is left.

        `on_ready` is told whether the server passed the canaries, or refused them all.
        """
        with (
            handling_signals(self._signals.append, signal.SIGQUIT),
            tempfile.TemporaryDirectory(prefix="npu-tts-") as folder,
            Child(
                command,
                adopt_orphans=True,
                env={**environment, "PYTHONFAULTHANDLER": "1", READY_FILE_VARIABLE: f"{folder}/ready"},
                stdout=sys.stderr,  # our stdout holds only the line that says "ready"
                preexec_fn=lambda: end_with_parent(signal.SIGTERM),
            ) as self._server,
        ):
            try:
                self._await("start", self._deadlines.start, self._client.is_up)
                if passed := self._send_canaries():
                    Path(folder, "ready").touch()
                on_ready(passed)
                self._watch()
                return self._end_of_drain()
            except _Stopped:
                return self._shut_down()
            except Failure as failure:
                logger.error("%s", failure)
                if failure.hung or self._says_it_is_stuck():
                    _abort_with_stacks(self._server)
                if self._signals:
                    return 128 + self._signals[0]
                raise
            finally:
                self._client.http.close()

    def _await(self, what: str, seconds: float, done: Callable[[], bool]) -> None:
        started = time.monotonic()
        while True:
            if self._signals:
                raise _Stopped
            if (status := self._server.shell_status) is not None:
                raise Failure(
                    f"The server ended with status {status} during its {what}. Its log is above.", status=status
                )
            if done():
                return
            if (waited := time.monotonic() - started) > seconds:
                raise Failure(f"The server hangs: its {what} did not end within {seconds:g} s.", hung=True)
            time.sleep(min(0.01 + waited / 2, _TICK_SECONDS))

    def _send_canaries(self) -> bool:
        """Returns False if we do not know the model, and it refuses every kind of request that we try."""
        model = self._find_model()
        for first, *others in [list(canary.requests(model))] if model else canary.guesses():
            try:
                self._send(first, 3 * self._deadlines.canary, may_be_refused=model is None)
            except Refused as error:
                logger.info("This model needs another kind of request. %s", error)
                continue
            for each in others:
                with suppress(Refused):  # an unknown model may not stream
                    self._send(each, self._deadlines.canary, may_be_refused=model is None)
            return True
        logger.warning("npu-tts does not know this model, and it refused each canary. Send it a request of your own.")
        return False

    def _send(self, request: canary.Canary, seconds: float, may_be_refused: bool) -> None:
        """vLLM-Omni gives requests to its replicas in turn, so a round has one request for each of them."""
        suspects = set(range(self._replicas))  # the places in a round at which no speech has ended yet
        for tries_left in reversed(range(_TRIES)):
            for place in range(self._replicas):
                last_try = request.must_end and not tries_left and place in suspects
                if self._ends(request, seconds, may_be_refused, last_try):
                    suspects.discard(place)
            if not (suspects and request.must_end):
                return
            request = replace(request, body=request.body | {"seed": tries_left})  # the config may fix the seed

    def _ends(self, request: canary.Canary, seconds: float, may_be_refused: bool, last_try: bool) -> bool:
        """Sends one request, and says whether its speech ended by itself. Any other fault is raised."""
        reply, started = _in_background(self._checker.check, request), time.monotonic()
        self._await(f"{request.name} request", seconds, reply.done)
        try:
            logger.info("Canary %s: %d samples in %.1f s.", request.name, reply.result(), time.monotonic() - started)
        except (SynthesisError, Refused) as error:
            if may_be_refused and isinstance(error, Refused) and error.status in _UNSUITABLE:
                raise
            if not isinstance(error, canary.Endless) or last_try:
                raise Failure(f"The {request.name} request failed: {error} (see the server's log above)") from None
            logger.info("Canary %s: %s", request.name, error)
            return False
        return True

    def _health(self) -> httpx.Response:
        """Asks until an answer comes. The caller sets the deadline."""
        while True:
            try:
                return self._client.http.get("/health")
            except httpx.HTTPError:
                time.sleep(1)

    def _says_it_is_stuck(self) -> bool:
        """The server's own watchdog may fail a canary before our deadline does."""
        with suppress(httpx.HTTPError):
            health = self._client.http.get("/health", timeout=_HEALTH_SECONDS)
            return health.status_code == 503 and _DRAINING not in health.text
        return False

    def _watch(self) -> None:
        """Polls /health, since the API keeps running when a stage dies. Returns if someone else stops the server."""
        while True:
            due = time.monotonic() + _HEALTH_SECONDS
            self._await("service", 2 * _HEALTH_SECONDS, lambda due=due: time.monotonic() > due)  # type: ignore[misc]
            reply = _in_background(self._health)
            self._await("answer to /health", min(_SILENCE_SECONDS, self._deadlines.canary), reply.done)
            if (health := reply.result()).status_code < 500:
                continue
            if self._signals:
                raise _Stopped
            if _DRAINING in health.text:
                return
            said = f"/health says {health.status_code} {health.text[:300]}".strip()
            raise Failure(f"A stage of the server has died or hangs: {said}. Its log is above.", hung=True)

    def _shut_down(self) -> int:
        self._server.send_signal(self._signals[0])
        return self._end_of_drain()

    def _end_of_drain(self) -> int:
        """A second signal to us ends the wait."""
        deadline = time.monotonic() + self._deadlines.drain + GRACE_SECONDS
        while self._server.wait_for(_TICK_SECONDS) is None and len(self._signals) < 2 and time.monotonic() < deadline:
            pass
        if (status := self._server.shell_status) is not None:
            return status
        if len(self._signals) < 2:
            logger.error("The server has not ended %g s after its drain, so it is killed.", GRACE_SECONDS)
            _abort_with_stacks(self._server)
        return 128 + self._signals[0] if self._signals else 1


def _abort_with_stacks(server: Child) -> None:
    """Python's fault handler prints each thread's stack, even if the thread is stuck in a call to the driver."""
    for process in server.tree():
        with suppress(psutil.Error):
            if process.status() == psutil.STATUS_ZOMBIE or "resource_tracker" in " ".join(process.cmdline()):
                continue
            os.write(2, f"\nThe stacks of {process.name()} (pid {process.pid}):\n".encode())
            process.rlimit(resource.RLIMIT_CORE, (0, 0))
            process.send_signal(signal.SIGABRT)
            process.resume()
            deadline = time.monotonic() + 2
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.02)


def _in_background(function: Callable[..., T], *args: Any) -> "Future[T]":
    """Calls `function` in a daemon thread. Unlike a ThreadPoolExecutor's thread, that cannot delay our exit."""
    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(function(*args))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future
