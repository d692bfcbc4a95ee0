"""Sends a benchmark's requests to a server: npu-tts, stock vLLM-Omni, or another that streams WAV."""

import asyncio
import resource
from contextlib import AsyncExitStack
from dataclasses import replace

import httpx

from npu_tts.bench.traces import Json, Load
from npu_tts.bench.work import Workload
from npu_tts.errors import InputError, NpuTtsError, SynthesisError
from npu_tts.platform.speech_client import SPEECH_PATH, Refused, SpeechClient, TimedOut, api_fields, server_url
from npu_tts.tracing import facts


class Server:
    """No proxy is used, because its time would be measured too. `extra` holds more fields for every request."""

    def __init__(
        self,
        url: str,
        work: Workload,
        *,
        timeout: float = 120,
        model: str | None = None,
        api_key: str | None = None,
        extra: Json | None = None,
    ) -> None:
        self._url, self.work, self._model, self._extra = server_url(url), work, model, extra or {}
        if self._url.userinfo or self._url.query:
            raise InputError("--url is stored in the result, so it may hold no password or query. Use --api-key.")
        self._client = SpeechClient(self._url, api_key, timeout)
        self._fields = api_fields(work.settings) | ({"model": model} if model else {})

    def facts(self) -> Json:
        """Only our plugin says what it runs on. For another server that stays unknown."""
        try:
            status, version, models = map(self._client.get_json, (facts.STATUS_PATH, "/version", "/v1/models"))
        except SynthesisError as error:
            raise NpuTtsError(f"There is no answer from {self._url}. {error} Is the server up?") from None
        listed = [model.get("id") for model in models.get("data") or () if isinstance(model, dict)]
        unknown = {
            "evidence": facts.UNKNOWN,
            **dict.fromkeys(("model", "chip", "host", "config", "fast_paths")),
            "versions": {"server": str(version["version"])} if "version" in version else {},
        }
        found = status if status.keys() >= unknown.keys() else unknown
        return found | {"url": str(self._url), "model": self._model or next(iter(listed), found["model"])}

    def accepts(self, text: str) -> bool:
        """Asks our plugin for one frame of `text`. Another server may not take that limit, so it is not asked."""
        try:
            if self._client.get_json(facts.STATUS_PATH):
                self._client.post(SPEECH_PATH, {"input": text} | self._fields | self._extra | {"max_new_tokens": 1})
        except NpuTtsError as error:  # the measurement reports any other failure
            return not (isinstance(error, Refused) and error.status == 400)
        return True

    def launches(self) -> None:
        """A client cannot count them."""

    def serve(self, load: Load) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (files := 2 * load.streams + 256):  # each stream has a socket, and the usual limit is 1,024
            resource.setrlimit(resource.RLIMIT_NOFILE, (files if hard < 0 else min(files, hard), hard))
        asyncio.run(self._serve(load))

    async def _serve(self, load: Load) -> None:
        async with AsyncExitStack() as stack:
            connections = [
                await stack.enter_async_context(self._client.async_connection()) for _ in range(load.streams)
            ]
            tasks = {asyncio.create_task(self._send_requests(connection, load)) for connection in connections}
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

    async def _send_requests(self, connection: httpx.AsyncClient, load: Load) -> None:
        trace = None
        while not load.done:
            if due := load.due(trace):
                await asyncio.sleep(due - load.clock())
            trace, failure = load.send(due), None
            text, fields = replace(self.work, settings=self._fields).request(trace.index)
            try:
                async for seconds in self._client.stream_async(connection, {"input": text} | fields | self._extra):
                    load.receive(trace, seconds)
            except SynthesisError as error:
                failure = f"{error} That is the limit of --timeout." if isinstance(error, TimedOut) else str(error)
            load.end(trace, failure)
            if trace.error and len(load.traces) >= load.count:
                return  # otherwise a server that fails at once is flooded until the slowest request ends
