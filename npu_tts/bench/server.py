"""A server's /v1/audio/speech as a source: npu-tts, stock vLLM-Omni, or another that streams 16-bit WAV."""

import asyncio
import base64
import json
import mimetypes
import struct
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

import httpx

from npu_tts.bench.traces import Json, Load, Trace
from npu_tts.bench.work import Work
from npu_tts.errors import InputError, NpuTtsError, SynthesisError
from npu_tts.tracing import facts

MAX_CLIP_BYTES = 32 << 20
_SPEECH_PATH = "/v1/audio/speech"
_FIELDS = {"instruct": "instructions", "max_frames": "max_new_tokens"}  # where the API has another name
_REFUSALS = (400, 401, 403, 404, 405, 413, 422)  # the request is at fault, not the load
_MAX_HEADER_BYTES = 4096
_MAX_EXCERPT = 300


def _root(url: str) -> httpx.URL:
    """People paste the server's address, an OpenAI base URL, or the whole route."""
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise InputError("--url takes a server's whole address, such as http://HOST:8000.")
    if parsed.userinfo or parsed.query:
        raise InputError("--url is stored in the result, so it takes no password or query. Use --api-key.")
    path = parsed.path.rstrip("/").removesuffix("/audio/speech").removesuffix("/v1")
    return parsed.copy_with(path=path, fragment=None)


def _inline(clip: Path) -> str:
    if clip.stat().st_size > MAX_CLIP_BYTES:
        raise InputError(f"{clip} is larger than {MAX_CLIP_BYTES >> 20} MiB. Cut it to a few sentences.")
    return f"data:{mimetypes.guess_type(clip)[0] or 'audio/wav'};base64,{base64.b64encode(clip.read_bytes()).decode()}"


def _cause(reply: str) -> str:
    """The message of an OpenAI-style error, or else how the reply starts."""
    try:
        reply = str(json.loads(reply)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        reply = reply or "no reason given"
    return "".join(letter if letter.isprintable() else " " for letter in reply[:_MAX_EXCERPT])


async def _events(response: httpx.Response) -> AsyncIterator[bytes]:
    async for line in response.aiter_lines():
        if not line.startswith("data:"):
            continue
        try:
            event = json.loads(line[5:])
            kind, audio = event["type"], base64.b64decode(event.get("audio", ""))
        except (ValueError, LookupError, TypeError):
            raise SynthesisError(f"The server sent an event that is not of the speech API: {_cause(line)}") from None
        if kind == "speech.audio.done":
            return
        if kind == "speech.audio.error":
            raise SynthesisError(_cause(line[5:]))
        yield audio
    raise SynthesisError("The stream broke off before its last event.")


async def _seconds(packets: AsyncIterator[bytes]) -> AsyncIterator[float]:
    """How long each packet of a streamed WAV plays. Its header gives the rate, and is not audio."""
    header, bytes_a_second = b"", 0
    async for packet in packets:
        if not bytes_a_second:
            header += packet
            layout, data = header.find(b"fmt "), header.find(b"data", 0, _MAX_HEADER_BYTES)
            if not b"RIFF".startswith(header[:4]) or (data < 0 and len(header) > _MAX_HEADER_BYTES):
                raise SynthesisError("The server's reply is not a WAV stream.")
            if data < 0 or len(header) < data + 8:
                continue
            if not 0 < layout <= data - 24 or not (bytes_a_second := struct.unpack_from("<I", header, layout + 16)[0]):
                raise SynthesisError("The server's WAV header gives no rate.")
            packet = header[data + 8 :]
        yield len(packet) / bytes_a_second


class Server:
    """Requests go straight to the address given: a proxy would be timed too, so none is used."""

    def __init__(
        self,
        url: str,
        work: Work,
        *,
        timeout: float = 120,
        model: str | None = None,
        api_key: str | None = None,
        extra: Json | None = None,
    ) -> None:
        if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            raise InputError("The API key must be printable ASCII, with no space or line break at its ends.")
        self._root, self.work, self._timeout, self._model = _root(url), work, timeout, model
        self._options: dict[str, Any] = {
            "base_url": self._root,
            "headers": {"Authorization": f"Bearer {api_key}"} if api_key else {},
            "timeout": timeout,
            "trust_env": False,
            "verify": httpx.create_ssl_context(),  # it is slow to make, so the clients share one
        }
        self._body: Json = {"model": model} if model else {}
        if clip := work.settings.get("ref_audio"):
            self._body["ref_audio"] = _inline(Path(clip))
        self._body |= {"stream": True, "stream_format": "sse"} | (extra or {}) | {"response_format": "wav"}

    def facts(self) -> Json:
        """Only the plugin says what it runs on. Of another server, the client's own host would be a wrong answer."""
        with httpx.Client(**self._options) as client:
            status, version, models = (
                self._ask(client, path) for path in (facts.STATUS_PATH, "/version", "/v1/models")
            )
        listed = [model.get("id") for model in models.get("data") or () if isinstance(model, dict)]
        unknown = {
            "evidence": facts.UNKNOWN,
            **dict.fromkeys(("model", "chip", "host", "config", "fast_paths")),
            "versions": {"server": str(version["version"])} if "version" in version else {},
        }
        found = status if status.keys() >= unknown.keys() else unknown
        return found | {"url": str(self._root), "model": self._model or next(iter(listed), found["model"])}

    def _ask(self, client: httpx.Client, path: str) -> Json:
        """Empty if the server has no such route."""
        try:
            response = client.get(path)
            answer = response.json() if response.status_code == 200 else {}
        except httpx.HTTPError as error:
            raise NpuTtsError(f"No answer from {self._root}: {self._describe(error)} Is the server up?") from None
        except ValueError:
            return {}
        return answer if isinstance(answer, dict) else {}

    def accepts(self, text: str) -> bool:
        """Only the plugin is asked, for one frame. Another server may not take that limit."""
        with httpx.Client(**self._options) as client:
            if not self._ask(client, facts.STATUS_PATH):
                return True
            body = self._request(text, self.work.settings) | {"max_new_tokens": 1}
            with suppress(httpx.HTTPError):  # the loads report that
                return client.post(_SPEECH_PATH, json=body).status_code != 400
        return True

    def _request(self, text: str, settings: Json) -> Json:
        return {"input": text} | {_FIELDS.get(name, name): value for name, value in settings.items()} | self._body

    def launches(self) -> None:
        """A client cannot see them."""

    def serve(self, load: Load) -> None:
        asyncio.run(self._serve(load))

    async def _serve(self, load: Load) -> None:
        async with AsyncExitStack() as stack:
            # A pool for each, because httpx scans all of a pool's connections at every request.
            clients = [await stack.enter_async_context(httpx.AsyncClient(**self._options)) for _ in range(load.streams)]
            tasks = {asyncio.create_task(self._keep_asking(client, load)) for client in clients}
            try:
                waiting = tasks
                while not load.done:
                    ended, waiting = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
                    for task in ended:
                        task.result()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _keep_asking(self, client: httpx.AsyncClient, load: Load) -> None:
        while not load.done:
            trace, failure = load.send(), None
            try:
                await self._listen(client, load, trace)
            except SynthesisError as error:
                failure = str(error)
            except httpx.HTTPError as error:
                failure = self._describe(error)
            load.end(trace, failure)
            if trace.error and len(load.traces) >= load.count:
                return  # a server that fails at once would be flooded until the slowest request had ended

    async def _listen(self, client: httpx.AsyncClient, load: Load, trace: Trace) -> None:
        body = self._request(*self.work.request(trace.index))
        async with client.stream("POST", _SPEECH_PATH, json=body) as response:
            if response.status_code != 200:
                await response.aread()
                kind = InputError if response.status_code in _REFUSALS else SynthesisError
                raise kind(f"The server answered {response.status_code}: {_cause(response.text)}")
            as_events = response.headers.get("content-type", "").startswith("text/event-stream")
            packets = _events(response) if as_events else response.aiter_bytes()
            async for seconds in _seconds(packets):
                load.hear(trace, seconds)

    def _describe(self, error: httpx.HTTPError) -> str:
        if isinstance(error, httpx.TimeoutException):
            return f"Nothing came for {self._timeout:g} s, which is --timeout."
        return f"{type(error).__name__}: {str(error).rstrip('.') or 'the connection was lost'}."
