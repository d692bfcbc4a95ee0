"""Upstream's speech requests, with the fields that our pipeline adds or widens, and the routes that take them."""

import base64
from typing import Any, Literal

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, PrivateAttr, model_validator
from vllm_omni.entrypoints.openai.protocol import audio as stock

from npu_tts.engine.dictionary import Dictionary
from npu_tts.engine.live import Utterance
from npu_tts.serving.delivery import MEDIA_TYPES, Delivery

_ADDED = ("sample_rate", "normalize", "dictionary", "by_sentence")


class _Settings(BaseModel):
    """`Request` checks their values, so a client gets the same errors as a caller in Python."""

    response_format: str = "wav"
    sample_rate: int | None = None
    speed: float | None = 1.0
    normalize: bool | None = None
    dictionary: dict[str, Any] | None = None  # never a path: a client must not read the server's files
    by_sentence: bool | None = None


class _Streamable(_Settings):
    @model_validator(mode="after")
    def validate_streaming_constraints(self) -> Any:
        """This replaces upstream's check of the same name, which knows neither G.711 nor speed in a stream."""
        return self


class SpeechRequest(_Streamable, stock.OpenAICreateSpeechRequest):
    segments: bool = False
    _utterance: Utterance | None = PrivateAttr(None)  # if this is one piece of a WebSocket's text
    _dictionary: Dictionary | None = PrivateAttr(None)  # that WebSocket's
    _delivery: Delivery | None = PrivateAttr(None)


class SessionConfig(_Streamable, stock.StreamingSpeechSessionConfig):
    split_granularity: Literal["none", "sentence", "clause"] = "none"
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    extra_params: dict[str, Any] | None = None


class BatchItem(_Settings, stock.SpeechBatchItem):
    response_format: str | None = None  # type: ignore[assignment]
    speed: float | None = None


class BatchRequest(_Settings, stock.BatchSpeechRequest):
    items: list[BatchItem] = Field(min_length=1)


def settings_of(request: Any) -> dict[str, Any]:
    """The fields of `Request` that are the same for every model, as far as the client has set them."""
    given = {name: getattr(request, name, None) for name in _ADDED} | {"format": request.response_format}
    given |= {"speed": request.speed} if request.speed != 1 else {}
    given |= {"by_sentence": True} if getattr(request, "segments", False) else {}
    return {name: value for name, value in given.items() if value is not None}


def _merge_batch_item(batch: BatchRequest, item: BatchItem) -> SpeechRequest:
    shared, own = ({name: value for name, value in each if value is not None} for each in (batch, item))
    return SpeechRequest(**shared | own)


def _with_segments(response: Response, delivery: Delivery) -> Response:
    body = {
        "audio": base64.b64encode(response.body).decode(),
        "media_type": response.media_type,
        "sample_rate": delivery.sample_rate,
        "segments": delivery.segments,
    }
    headers = {name: value for name, value in response.headers.items() if not name.startswith("content-")}
    return JSONResponse(body, headers=headers)


def install(app: Any) -> None:
    """FastAPI checks a body before a route runs. So our routes take the place of upstream's, and then call them."""
    from vllm_omni.entrypoints.openai import api_server

    router = APIRouter(dependencies=[Depends(api_server.validate_json_request)])

    @router.post("/v1/audio/speech")
    async def create_speech(request: SpeechRequest, raw_request: Request) -> Any:
        response = await api_server.create_speech(request=request, raw_request=raw_request)
        if response is None or response.status_code != 200:  # None if the client has gone
            return response
        if request.is_raw_audio_stream():
            response.headers["content-type"] = MEDIA_TYPES[request.response_format]
        if request.segments and request._delivery and not request.is_streaming():
            return _with_segments(response, request._delivery)
        return response

    @router.post("/v1/audio/speech/batch")
    async def create_speech_batch(request: BatchRequest, raw_request: Request) -> Any:
        return await api_server.create_speech_batch(request=request, raw_request=raw_request)

    paths = {route.path for route in router.routes}
    app.router.routes[:] = [route for route in app.router.routes if getattr(route, "path", None) not in paths]
    app.include_router(router)
    app.state.openai_serving_speech._merge_batch_item = _merge_batch_item
