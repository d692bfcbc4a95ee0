"""Records one stage of a running vLLM-Omni server, ours or stock, through its profiler routes."""

import base64
import json
import shutil
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import msgspec

from npu_tts.errors import InputError, NpuTtsError
from npu_tts.profiler.facts import Run
from npu_tts.profiler.readers.layout import captures_in
from npu_tts.profiler.recorders import parse, timed, warmed_up
from npu_tts.tracing import notes

PATIENCE = 30  # seconds for a capture to appear once the server says that it has stopped
_WAV_HEADER = 44
_CONFIG = "profiler_config: {profiler: torch, torch_profiler_dir: DIR, torch_profiler_with_stack: false}"


def _audio_events(response: httpx.Response) -> Iterator[bytes]:
    for line in (line for line in response.iter_lines() if line.startswith("data:")):
        try:
            event = json.loads(line[5:])
            kind, audio = event["type"], base64.b64decode(event.get("audio", ""))
        except (ValueError, LookupError, TypeError):
            raise NpuTtsError(f"The server sent an event that is not of the speech API: {line[:500]!r}") from None
        if kind == "speech.audio.done":
            return
        if kind == "speech.audio.error":
            raise NpuTtsError(f"The server failed during the speech: {line[5:500]!r}")
        yield audio
    raise NpuTtsError("The server's stream broke off before its last event.")


class Server:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        try:
            address = httpx.URL(url.rstrip("/").removesuffix("/v1"))
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise InputError(f"--url needs the server's address, such as http://localhost:8000, not {url!r}.")
        self._client = httpx.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=httpx.Timeout(1800, connect=10),  # stopping parses the recording, which can take many minutes
            trust_env=address.host not in ("localhost", "127.0.0.1", "::1"),
        )

    @contextmanager
    def _post(self, route: str, body: dict[str, Any]) -> Iterator[httpx.Response]:
        try:
            with self._client.stream("POST", route, json=body) as response:
                if response.status_code == 404 and route.endswith("_profile"):
                    raise InputError(f"The server has no profiler routes. Give the stage this in its YAML: {_CONFIG}")
                if not response.is_success:
                    kind = InputError if response.is_client_error else NpuTtsError
                    raise kind(f"The server answered {route} with {response.status_code}: {response.read()[:500]!r}")
                yield response
        except httpx.HTTPError as error:
            raise NpuTtsError(f"{route} on {self._client.base_url} failed: {error!r}") from None

    def speak(self, request: dict[str, Any]) -> Iterator[float]:
        """As WAV, whose header gives the rate. It comes in events, since a raw stream that is cut short breaks off."""
        body = request | {"stream": True, "stream_format": "sse", "response_format": "wav"}
        with self._post("/v1/audio/speech", body) as response:
            header = b""
            for data in _audio_events(response):
                missing = _WAV_HEADER - len(header)
                header += data[:missing]
                if len(header) == _WAV_HEADER:
                    (bytes_a_second,) = struct.unpack_from("<I", header, 28)
                    if not header.startswith(b"RIFF") or not bytes_a_second:
                        raise NpuTtsError(f"The server answered with something other than WAV: {header!r}")
                    yield len(data[missing:]) / bytes_a_second

    @contextmanager
    def profiling(self, stage: int) -> Iterator[None]:
        def call(route: str) -> None:
            with self._post(route, {"stages": [stage]}) as response:
                response.read()

        call("/start_profile")
        try:
            yield
        except BaseException:
            with suppress(NpuTtsError):  # a server left recording fills its disk
                call("/stop_profile")
            raise
        call("/stop_profile")


def _new_captures(folder: Path, before: list[Path], stage: int) -> list[Path]:
    deadline = time.monotonic() + PATIENCE
    while True:
        time.sleep(0.25)
        found = [capture for capture in captures_in(folder) if capture not in before]
        # Off Ascend the server compresses its trace in the background, and both files exist meanwhile.
        if found and not any(capture.with_suffix("") in found for capture in found if capture.suffix == ".gz"):
            return found
        if time.monotonic() > deadline:
            raise NpuTtsError(
                f"No new capture appeared in {folder}. The server answers SUCCESS whatever happens, so check that it "
                f"has a stage {stage}, that this is that stage's torch_profiler_dir, and its log."
            )


def record(server: Server, request: dict[str, Any], stage: int, source: Path, output: Path, warm_up: int) -> list[Path]:
    """Copies what appears in `source`, the stage's torch_profiler_dir, to `output`: a capture for each replica."""
    unprofiled = warmed_up(lambda: server.speak(request), warm_up)
    before = captures_in(source)
    with server.profiling(stage):
        recorded = timed(lambda: server.speak(request))
    copies = []
    for number, capture in enumerate(_new_captures(source, before, stage)):
        copy = output / (capture.name if capture.is_dir() else f"process{number}")
        if capture.is_dir():
            shutil.copytree(capture, copy)
        else:
            copy.mkdir()
            shutil.copy(capture, copy)
        notes.append(copy, "run", msgspec.to_builtins(Run(recorded, unprofiled, server_stage=stage)))
        copies += captures_in(copy)
    for copy in copies:
        parse(copy)
    return copies
