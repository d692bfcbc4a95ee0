"""A client of /v1/audio/speech, for npu-tts, stock vLLM-Omni, or any other server that sends WAV audio."""

import base64
import json
import mimetypes
import struct
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from httpx_sse import EventSource

from npu_tts.errors import InputError, SynthesisError

Json = dict[str, Any]

SPEECH_PATH = "/v1/audio/speech"
MAX_CLIP_BYTES = 32 << 20
_API_NAMES = {"instruct": "instructions", "max_frames": "max_new_tokens"}
_REFUSALS = (400, 401, 403, 404, 405, 413, 422)  # with these, the request is at fault and not the server
_MAX_HEADER_BYTES = 4096
_MAX_EXCERPT = 500


class Refused(InputError):
    """The server does not accept this request."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class TimedOut(SynthesisError):
    """The server sent nothing for longer than the client's timeout."""


class BrokenStream(SynthesisError):
    """The reply began, and then stopped before its end."""


class Reply(NamedTuple):
    pcm: bytes
    bytes_per_second: int | None  # only a WAV header gives it
    headers: httpx.Headers


def server_url(url: str) -> httpx.URL:
    """`url` may be the server's address, an OpenAI base URL, or the whole speech route."""
    with suppress(httpx.InvalidURL):
        parsed = httpx.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) <= 65535:
            path = parsed.path.rstrip("/").removesuffix("/audio/speech").removesuffix("/v1")
            return parsed.copy_with(path=path, fragment=None)
    raise InputError("--url needs the server's address, such as http://localhost:8000.")


def data_url(audio: bytes, media_type: str | None = None) -> str:
    return f"data:{media_type or 'audio/wav'};base64,{base64.b64encode(audio).decode()}"


def api_fields(settings: Mapping[str, Any]) -> Json:
    """The fields of a `Request` under the API's names. The file that `ref_audio` names is sent inline."""
    fields = {_API_NAMES.get(name, name): value for name, value in settings.items()}
    if clip := fields.get("ref_audio"):
        if Path(clip).stat().st_size > MAX_CLIP_BYTES:
            raise InputError(f"{clip} is larger than {MAX_CLIP_BYTES >> 20} MiB. Cut it to a few sentences.")
        fields["ref_audio"] = data_url(Path(clip).read_bytes(), mimetypes.guess_type(clip)[0])
    return fields


def _reason(reply: str) -> str:
    """The message of an OpenAI-style error, or else the start of the reply."""
    with suppress(ValueError, LookupError, TypeError):
        reply = str(json.loads(reply)["error"]["message"])
    return "".join(letter if letter.isprintable() else " " for letter in reply[:_MAX_EXCERPT]) or "no reason given"


def _error_of(response: httpx.Response) -> Exception:
    message = f"The server answered {response.status_code}: {_reason(response.text)}"
    return Refused(message, response.status_code) if response.status_code in _REFUSALS else SynthesisError(message)


def _is_a(media_type: str, response: httpx.Response) -> bool:
    return media_type in response.headers.get("content-type", "")


class _WavStream:
    """Takes a WAV file in pieces. The `wave` module needs true sizes in the header, which a stream cannot give."""

    def __init__(self) -> None:
        self._header, self.bytes_per_second, self.done = b"", 0, False

    def samples(self, piece: bytes) -> bytes:
        """The part of `piece` that comes after the header."""
        if self.bytes_per_second:
            return piece
        header = self._header = self._header + piece
        layout, data = header.find(b"fmt "), header.find(b"data", 0, _MAX_HEADER_BYTES)
        if not b"RIFF".startswith(header[:4]) or (data < 0 and len(header) > _MAX_HEADER_BYTES):
            raise SynthesisError("The server's reply is not a WAV stream.")
        if data < 0 or len(header) < data + 8:
            return b""
        if 0 < layout <= data - 24:
            (self.bytes_per_second,) = struct.unpack_from("<I", header, layout + 16)
        if not self.bytes_per_second:
            raise SynthesisError("The server's WAV header gives no rate.")
        return header[data + 8 :]

    def seconds(self, piece: bytes) -> float:
        return len(self.samples(piece)) / (self.bytes_per_second or 1)

    def seconds_of_event(self, data: str) -> float:
        try:
            event = json.loads(data or '{"type": "keep-alive"}')
            kind, audio = event["type"], base64.b64decode(event.get("audio", ""))
        except (ValueError, LookupError, TypeError):
            raise SynthesisError(f"The server sent an event that is not of the speech API: {_reason(data)}") from None
        if kind == "speech.audio.error":
            raise SynthesisError(f"The server failed during the speech: {_reason(data)}")
        self.done = kind == "speech.audio.done"
        return 0 if self.done else self.seconds(audio)


def _streamed(body: Json) -> Json:
    """Events are the default, because only their last one shows that a speech is whole."""
    return {"stream": True, "stream_format": "sse"} | body | {"response_format": "wav"}


class SpeechClient:
    """`timeout` is the longest wait for any one packet. `options` are httpx's, and by default no proxy is used."""

    def __init__(
        self,
        url: httpx.URL | str,
        api_key: str | None = None,
        timeout: httpx.Timeout | float | None = None,
        **options: Any,
    ) -> None:
        if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            raise InputError("The API key must be printable ASCII, with no space or line break at its ends.")
        self._options: Json = {
            "base_url": url,
            "headers": {"Authorization": f"Bearer {api_key}"} if api_key else {},
            "timeout": timeout,
            "trust_env": False,
            "verify": httpx.create_ssl_context(),  # it is slow to make, so all connections share it
        } | options
        self.http = httpx.Client(**self._options)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx.ReadTimeout:
            raise TimedOut(f"The server sent nothing for {self.http.timeout.read} s.") from None
        except httpx.HTTPError as error:
            cause = str(error).rstrip(".") or "the connection was lost"
            raise SynthesisError(f"The request to the server failed with {type(error).__name__}: {cause}.") from None

    def is_up(self) -> bool:
        try:
            return self.http.get("/health", timeout=2).status_code == 200
        except httpx.HTTPError:
            return False

    def get_json(self, path: str) -> Json:
        """The JSON object at `path`. It is empty if the server has no such route."""
        with self._explaining_errors(), suppress(ValueError):
            if (response := self.http.get(path)).status_code == 200 and isinstance(answer := response.json(), dict):
                return answer
        return {}

    @contextmanager
    def _posting(self, path: str, body: Json) -> Iterator[httpx.Response]:
        with self._explaining_errors(), self.http.stream("POST", path, json=body) as response:
            if not response.is_success or (path == SPEECH_PATH and _is_a("json", response)):
                response.read()
                raise _error_of(response)
            yield response

    def post(self, path: str, body: Json) -> None:
        with self._posting(path, body) as response:
            response.read()

    def speak(self, body: Json) -> Reply:
        """The whole audio of a request for `wav` or `pcm`."""
        data, wav = bytearray(), _WavStream()
        with self._posting(SPEECH_PATH, body) as response:
            try:
                for piece in response.iter_bytes():
                    data += piece
            except httpx.TransportError:
                if not data:
                    raise
                raise BrokenStream("The stream broke off before its end.") from None
        pcm = wav.samples(bytes(data)) if data.startswith(b"RIFF") else bytes(data)
        return Reply(pcm, wav.bytes_per_second or None, response.headers)

    def stream(self, body: Json) -> Iterator[float]:
        """Yields the seconds of audio in each event, as it arrives."""
        wav = _WavStream()
        with self._posting(SPEECH_PATH, _streamed(body)) as response:
            for event in EventSource(response).iter_sse():
                yield wav.seconds_of_event(event.data)
                if wav.done:
                    return
        raise BrokenStream("The stream broke off before its last event.")

    def async_connection(self) -> httpx.AsyncClient:
        """Use one for each concurrent stream, because httpx scans all of a pool's connections at every request."""
        return httpx.AsyncClient(**self._options)

    async def stream_async(self, connection: httpx.AsyncClient, body: Json) -> AsyncIterator[float]:
        """Like `stream`. It also takes a raw WAV stream, from a server that sends no events."""
        wav = _WavStream()
        with self._explaining_errors():
            async with connection.stream("POST", SPEECH_PATH, json=_streamed(body)) as response:
                if response.status_code != 200:
                    await response.aread()
                    raise _error_of(response)
                if not _is_a("text/event-stream", response):
                    async for piece in response.aiter_bytes():
                        yield wav.seconds(piece)
                    return
                async for event in EventSource(response).aiter_sse():
                    yield wav.seconds_of_event(event.data)
                    if wav.done:
                        return
        raise BrokenStream("The stream broke off before its last event.")
