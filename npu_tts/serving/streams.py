"""Makes a stream report whether its speech is complete. On a WebSocket it also corrects the sample rate."""

import json
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send
from vllm_omni.entrypoints.openai.speech_usage import SpeechOutputTokenCounter
from vllm_omni.entrypoints.openai.tts_adapters.base import TTSGenerationError

from npu_tts.serving import logger
from npu_tts.serving.middleware import Middleware, event_in, is_speech


@dataclass
class _Outcome:
    """What the engine has reported about the speech that one connection is sending."""

    sample_rate: int | None = None
    capped: bool = False


_outcome: ContextVar[_Outcome] = ContextVar("outcome")


@asynccontextmanager
async def _as_server_errors() -> AsyncIterator[None]:
    """A request that the watchdog ends raises a plain RuntimeError, which vLLM-Omni 0.28 would answer with 400."""
    try:
        yield
    except RuntimeError as error:
        if type(error) is not RuntimeError:
            raise
        raise TTSGenerationError(str(error)) from error


class Reporter(Middleware):
    def __init__(self, app: Any, speech: Any) -> None:
        super().__init__(app)
        self._speech, engine = speech, speech.engine_client
        self._stock_generate, engine.generate = engine.generate, self._generate

    async def _generate(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        """Raise an error for an aborted or failed request. Upstream can treat these like finished ones."""
        outcome, usage = _outcome.get(_Outcome()), SpeechOutputTokenCounter()
        async with aclosing(self._stock_generate(*args, **kwargs)) as results, _as_server_errors():
            async for result in results:
                for output in result.outputs or ():
                    if output.finish_reason in ("error", "abort"):
                        raise TTSGenerationError(str(output.stop_reason or "The engine gave up this request."))
                usage.observe(result)
                outcome.capped = usage.stage0_finish_reason == "length"
                outcome.sample_rate = outcome.sample_rate or self._rate_in(result)
                yield result

    def _rate_in(self, result: Any) -> int | None:
        rate = (self._speech._extract_audio_output(result)[0] or {}).get("sr")
        if isinstance(rate, list):
            rate = rate[-1] if rate else None
        return None if rate is None else int(rate)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if is_speech(scope):
            _outcome.set(outcome := _Outcome())
            send = (_over_websocket if scope["type"] == "websocket" else _over_http)(send, outcome)
        await self._app(scope, receive, send)


def _over_http(send: Send, outcome: _Outcome) -> Send:
    """If raw audio was cut short, close the connection before the body's end. It has no other way to say so."""
    raw = False

    async def wrapped_send(message: Message) -> None:
        nonlocal raw
        if message["type"] == "http.response.start":
            headers = Headers(raw=message["headers"])
            raw = headers.get("content-type", "").startswith("audio/") and "content-length" not in headers
        elif raw and outcome.capped and not message.get("more_body"):
            logger.info("A raw stream reached its limit of frames, so its response is left incomplete.")
            return
        await send(message)

    return wrapped_send


def _over_websocket(send: Send, outcome: _Outcome) -> Send:
    """Upstream reports 24,000 Hz for every model. So `audio.start` is delayed until the first audio gives the rate."""
    held: list[dict[str, Any]] = []

    async def send_event(event: dict[str, Any]) -> None:
        await send({"type": "websocket.send", "text": json.dumps(event, ensure_ascii=False)})

    async def wrapped_send(message: Message) -> None:
        event = event_in(message)
        if event.get("type") == "audio.start" and "sample_rate" in event:
            held.append(event)
            return
        if held:
            await send_event(held.pop() | {"sample_rate": outcome.sample_rate})
        if event.get("type") == "audio.done":
            finish = "error" if event["error"] else "length" if outcome.capped else "stop"
            await send_event(event | {"finish_reason": finish})
        else:
            await send(message)

    return wrapped_send
