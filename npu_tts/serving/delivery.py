"""Brings the worker's audio to the speed, rate and format that a client asked for, with the code that `speak` uses.

It runs in the API server, so it takes no time from the worker's steps.
"""

import asyncio
import base64
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

import numpy as np
import torch
from vllm_omni.entrypoints.openai.protocol.audio import AudioResponse
from vllm_omni.entrypoints.openai.speech_usage import SpeechOutputTokenCounter

from npu_tts.engine.audio import encode
from npu_tts.engine.conversion import Converter
from npu_tts.engine.parts import PromptSequence
from npu_tts.engine.subtitles import segments_of
from npu_tts.errors import InputError
from npu_tts.models.output import G711, PHONE_RATE, RAW, check_format
from npu_tts.serving import wire

KEY = "npu_tts_delivery"  # a key in the parameters that upstream carries from a request to its response
MEDIA_TYPES = {
    **{name: f"audio/{name}" for name in ("wav", "flac", "ogg", "pcm")},
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "mulaw": "audio/PCMU",
    "alaw": "audio/PCMA",
}
_LONG_SAMPLES = 1 << 17  # more than this is converted on a thread, so that it delays no stream


def _listed(value: Any) -> list[torch.Tensor]:
    """Upstream gives a tensor, or a list of them if it has gathered several steps."""
    return [] if value is None else value if isinstance(value, list) else [value]


class _Converted:
    """One of the engine's results, with other audio."""

    def __init__(self, result: Any, audio: np.ndarray, sample_rate: int) -> None:
        self._result = result
        self.multimodal_output = {"audio": torch.from_numpy(audio) if len(audio) else None, "sr": sample_rate}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._result, name)


class Delivery:
    """Converts the results of one request. Its attributes are complete once the last result has passed."""

    def __init__(self, sequence: PromptSequence) -> None:
        self.sequence = sequence
        self.sample_rate: int | None = None
        self.seconds, self.capped = 0.0, False
        self.segments: list[dict[str, Any]] = []
        self.voice: np.ndarray | None = None

    async def convert(self, results: AsyncGenerator[Any, None]) -> AsyncIterator[Any]:
        converter, usage = None, SpeechOutputTokenCounter()
        async with aclosing(results):
            async for result in results:
                usage.observe(result)
                if not (payload := result.multimodal_output) or not (rates := _listed(payload.get("sr"))):
                    yield result
                    continue
                converter = converter or Converter(self.sequence.output, int(rates[-1]))
                chunks = (chunk.numpy() for chunk in _listed(payload.get("audio")))
                audio, last = np.concatenate([np.zeros(0, np.float32), *chunks]), wire.ENDS in payload
                long = len(audio) > _LONG_SAMPLES
                audio = await asyncio.to_thread(converter, audio, last) if long else converter(audio, last)
                self.sample_rate, self.seconds = converter.rate, self.seconds + len(audio) / converter.rate
                if last:
                    ends = (
                        converter.position(end) / converter.rate for end in _listed(payload[wire.ENDS])[-1].tolist()
                    )
                    self.segments = [each._asdict() for each in segments_of(self.sequence.texts, ends)]
                    self.voice = next((voice.numpy() for voice in _listed(payload.get(wire.VOICE))), None)
                yield _Converted(result, audio, converter.rate)
        self.capped = usage.stage0_finish_reason == "length"


def _create_audio(audio: Any) -> AudioResponse:
    data = encode(audio.audio_tensor, audio.sample_rate, audio.response_format)
    text = base64.b64encode(data).decode() if audio.base64_encode else None
    return AudioResponse(audio_data=text or data, media_type=MEDIA_TYPES[audio.response_format])


def install(speech: Any) -> None:
    """Upstream's own conversions never run, because the audio already has its speed and its rate."""
    prepare, chunks = speech._prepare_speech_generation, speech._generate_audio_chunks
    events = speech._generate_audio_sse_events

    async def prepare_converted(request: Any, *args: Any, **kwargs: Any) -> tuple[str, Any, dict[str, Any]]:
        request_id, results, parameters = await prepare(request, *args, **kwargs)
        request._delivery = delivery = parameters[KEY]
        return request_id, delivery.convert(results), parameters

    async def encoded_chunks(results: Any, request_id: str, response_format: str = "pcm", **more: Any) -> Any:
        """Upstream gives 16-bit samples for any format."""
        async with aclosing(results), aclosing(chunks(results, request_id, response_format, **more)) as stock:
            async for chunk in stock:
                companded = response_format in G711
                yield encode(np.frombuffer(chunk, "<i2") / 32768, PHONE_RATE, response_format) if companded else chunk

    async def events_with_segments(*args: Any, request: Any, **more: Any) -> AsyncIterator[str]:
        async with aclosing(events(*args, request=request, **more)) as stock:
            async for event in stock:
                if request.segments and event.startswith("event: speech.audio.done"):
                    data = {"type": "speech.audio.segments", "segments": request._delivery.segments}
                    yield f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"
                yield event

    def check_stream(request: Any, mode_label: str) -> tuple[str, Any]:
        try:
            check_format(format := request.response_format)
            if format not in (*RAW, "wav"):
                raise InputError(f"A stream's response_format is wav or one of {', '.join(RAW)}, not {format}.")
            if request.segments and request.is_raw_audio_stream():
                raise InputError('A raw stream has no place for segments. Give stream_format "sse".')
        except InputError as error:
            return request.response_format, speech.create_error_response(error)
        return format, None

    speech._prepare_speech_generation, speech._generate_audio_chunks = prepare_converted, encoded_chunks
    speech._generate_audio_sse_events, speech.create_audio = events_with_segments, _create_audio
    speech._validate_speech_streaming_request = check_stream
    speech._validate_speech_sample_rate = lambda request: None  # `Request` checks it
