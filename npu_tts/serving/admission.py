"""Answers the probes, refuses speech that the server could not finish, and lets running requests end before a stop."""

import asyncio
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from npu_tts.errors import InputError
from npu_tts.platform.variables import READY_FILE_VARIABLE
from npu_tts.serving import logger, metrics
from npu_tts.serving.middleware import Middleware, event_in, is_speech
from npu_tts.serving.watchdog import Watchdog

_STOPPING = "The server is shutting down."
_TRY_AGAIN_LATER = 1013  # a WebSocket close code
_TICK_SECONDS = 0.05
_ERROR_SECONDS = 5  # the time for errors to reach their clients. Upstream first waits 2 s for each aborted request
QUEUE_VARIABLE, _QUEUE = "NPU_TTS_MAX_QUEUE", 256


class _Refusal(NamedTuple):
    reason: str
    status: int = 503
    kind: str = "ServiceUnavailableError"


class _Utterances:
    """Counts those that await their `session.done`. A client may begin the next one before that has come."""

    open, _writing = 0, False

    def note(self, event: dict[str, Any]) -> None:
        kind, text = event.get("type"), event.get("text")
        writes = kind == "input.text" and isinstance(text, str) and text != ""
        self.open += (writes or kind == "input.done") and not self._writing
        self._writing = (writes or self._writing) and kind not in ("input.done", "input.cancel")


def queue_size() -> int:
    """How many requests may wait for each replica, besides one for each of its slots."""
    text = os.environ.get(QUEUE_VARIABLE, "").strip() or str(_QUEUE)
    if not (text.isascii() and text.isdecimal() and len(text) < 10):
        raise InputError(f"{QUEUE_VARIABLE} must be a whole number of requests from 0 up, not {text!r}.")
    return int(text)


def _untested() -> _Refusal | None:
    """The supervisor creates a file when the canaries have passed, so that all the API servers learn it at once."""
    if not (path := os.environ.get(READY_FILE_VARIABLE)):
        return _Refusal("No canary has tested this server. Start it with `npu-tts serve`, or probe /health instead.")
    return None if Path(path).exists() else _Refusal("The server has not passed its canaries yet.")


def _count(refusal: _Refusal) -> None:
    metrics.REFUSED["full" if refusal.status == 429 else "unavailable"].inc()


class Admission(Middleware):
    """`most` is the number of requests that may run or wait at once."""

    def __init__(self, app: Any, watchdog: Watchdog, most: float) -> None:
        super().__init__(app)
        self._watchdog, self._most = watchdog, most
        self._draining = False
        self._busy: set[object] = set()  # HTTP requests, and WebSockets in the middle of an utterance

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        root = self._app.root_path or ""  # a proxy may leave vLLM's --root-path in front of a path
        probe = scope["path"].removeprefix(root) if scope["type"] == "http" else None
        if probe == "/ready":
            refusal = await self._refusal(counted=False) or _untested()
            body = {"status": "not ready", "reason": refusal.reason} if refusal else {"status": "ready"}
            await JSONResponse(body, refusal.status if refusal else 200)(scope, receive, send)
        elif probe == "/health" and (refusal := await self._refusal(counted=False)):
            await JSONResponse({"status": "unhealthy", "reason": refusal.reason}, refusal.status)(scope, receive, send)
        elif not is_speech(scope):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await self._session(scope, receive, send)
        elif refusal := await self._refusal():
            _count(refusal)
            reason, status, kind = refusal
            error = {"error": {"message": reason, "type": kind, "param": None, "code": status}}
            await JSONResponse(error, status, {"Retry-After": "1"} if status == 429 else None)(scope, receive, send)
        else:
            self._busy.add(request := object())
            try:
                await self._app(scope, receive, send)
            finally:
                self._busy.remove(request)

    async def _refusal(self, counted: bool = True) -> _Refusal | None:
        """A full server is still healthy. One request to the batch route counts as many as the engine has of it."""
        if reason := _STOPPING if self._draining else await self._watchdog.fault():
            return _Refusal(reason)
        if counted and max(len(self._busy), len(self.state.engine_client.request_states)) >= self._most:
            full = f"The server is full: {self._most} requests are running or waiting ({QUEUE_VARIABLE}). Try again."
            return _Refusal(full, 429, "RateLimitError")
        return None

    async def _session(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A WebSocket outlives its utterances, so it is admitted again each time that it has none under way."""
        session = _Utterances()

        async def admit() -> Message:
            message = await receive()
            if message["type"] != "websocket.receive":
                return message
            session.note(event_in(message))
            if session not in self._busy and (refusal := await self._refusal(counted=session.open > 0)):
                _count(refusal)
                await send({"type": "websocket.send", "text": json.dumps({"type": "error", "message": refusal.reason})})
                await send({"type": "websocket.close", "code": _TRY_AGAIN_LATER})
                return {"type": "websocket.disconnect", "code": _TRY_AGAIN_LATER}
            if session.open:
                self._busy.add(session)
            return message

        async def watch(message: Message) -> None:
            await send(message)
            if event_in(message).get("type") == "session.done":
                session.open = max(0, session.open - 1)
                if not session.open:
                    self._busy.discard(session)

        try:
            await self._app(scope, admit, watch)
        finally:
            self._busy.discard(session)

    @contextmanager
    def draining_first(self, seconds: float) -> Iterator[None]:
        """Make the engine's shutdown wait for running requests. On a signal, vLLM calls it from another thread."""
        engine, loop = self.state.engine_client, asyncio.get_running_loop()
        stock = engine.shutdown

        def shutdown(timeout: float | None = None) -> None:
            asyncio.run_coroutine_threadsafe(self._drain(seconds), loop).result()
            stock(timeout)

        engine.shutdown = shutdown
        try:
            yield
        finally:
            engine.shutdown = stock

    async def _drain(self, seconds: float) -> None:
        self._draining = True
        logger.info("New requests are refused. The %d that are running have %g s to end.", len(self._busy), seconds)
        deadline = time.monotonic() + seconds
        while self._busy and (now := time.monotonic()) < deadline + _ERROR_SECONDS:
            if now >= deadline:  # again at each tick, since a request may reach the engine late
                self._watchdog.fail(
                    f"{_STOPPING} This speech did not end within its {seconds:g} s (--shutdown-timeout)."
                )
            await asyncio.sleep(_TICK_SECONDS)
