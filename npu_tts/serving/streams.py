"""Times each speech, and makes a stream report whether it is complete. It corrects a stock WebSocket's rate."""

import json
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send
from vllm.sampling_params import RequestOutputKind
from vllm_omni.entrypoints.openai.speech_usage import SpeechOutputTokenCounter
from vllm_omni.entrypoints.openai.tts_adapters.base import TTSGenerationError

from npu_tts.serving import logger
from npu_tts.serving.api import runs_ours
from npu_tts.serving.metrics import Listener, SpeechTimer
from npu_tts.serving.middleware import Middleware, event_in, is_speech


@dataclass
class _Outcome:
    """What the engine has reported about the speech that one connection is sending."""

    sample_rate: int | None = None
    capped: bool = False
    arrived: float | None = None  # when its HTTP request came. A WebSocket's speeches are timed from their own starts
    listener: Listener = field(default_factory=Listener)
    speed: float = 1  # the factor by which the API server shortens the engine's audio


_outcome: ContextVar[_Outcome] = ContextVar("outcome")


def note_stretch(speed: float) -> None:
    """Tell the metrics that this connection's audio is played at `speed` after it has left the engine."""
    _outcome.get(_Outcome()).speed = speed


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
        self._has_our_websocket = runs_ours(engine)

    async def _generate(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        """Raise an error for an aborted or failed request. Upstream can treat these like finished ones."""
        outcome, usage = _outcome.get(_Outcome()), SpeechOutputTokenCounter()
        streamed = any(each.output_kind == RequestOutputKind.DELTA for each in kwargs.get("sampling_params_list") or ())
        timer = SpeechTimer(outcome.arrived or time.monotonic(), outcome.listener if streamed else None)
        finish, counted = "cancelled", 0
        try:
            async with aclosing(self._stock_generate(*args, **kwargs)) as results, _as_server_errors():
                async for result in results:
                    for output in result.outputs or ():
                        if output.finish_reason in ("error", "abort"):
                            raise TTSGenerationError(str(output.stop_reason or "The engine gave up this request."))
                    usage.observe(result)
                    outcome.capped = usage.stage0_finish_reason == "length"
                    rate, samples, is_all = self._audio_in(result)
                    outcome.sample_rate = outcome.sample_rate or rate
                    new = samples - counted if is_all or not streamed else samples
                    if new > 0 and outcome.sample_rate:
                        timer.add_audio(new / outcome.sample_rate / outcome.speed)
                        counted += new
                    if result.finished:
                        finish = "length" if outcome.capped else "stop"
                    yield result
        except Exception:
            finish = "error"
            raise
        finally:
            timer.end(finish)

    def _audio_in(self, result: Any) -> tuple[int | None, int, bool]:
        """Its sample rate, its samples, and whether it has a list of all the chunks so far instead of the new one."""
        output, key = self._speech._extract_audio_output(result)
        rate, audio = (output or {}).get("sr"), output[key] if key else None
        if isinstance(rate, list):
            rate = rate[-1] if rate else None
        chunks = audio if (is_all := isinstance(audio, list)) else [audio]
        samples = sum(chunk.shape[-1] for chunk in chunks if chunk is not None and chunk.ndim)
        return None if rate is None else int(rate), samples, is_all

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if is_speech(scope):
            _outcome.set(outcome := _Outcome(arrived=time.monotonic() if scope["type"] == "http" else None))
            if scope["type"] == "http":
                send = _over_http(send, outcome)
            elif self._has_our_websocket:  # its handler reports everything itself
                receive = _noting_interruptions(receive, outcome.listener)
            else:
                send = _over_websocket(send, outcome)
        await self._app(scope, receive, send)


def _noting_interruptions(receive: Receive, listener: Listener) -> Receive:
    async def wrapped_receive() -> Message:
        if event_in(message := await receive()).get("type") == "input.cancel":
            listener.heard_until = 0  # it drops the audio that it has left
        return message

    return wrapped_receive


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
