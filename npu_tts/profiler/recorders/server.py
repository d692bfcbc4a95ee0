"""Records one stage of a running vLLM-Omni server, ours or stock, through its profiler routes."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import msgspec

from npu_tts.errors import InputError, NpuTtsError
from npu_tts.platform.speech_client import Refused, SpeechClient, server_url
from npu_tts.profiler.facts import Run
from npu_tts.profiler.readers.layout import captures_in
from npu_tts.profiler.recorders import parse, time_request, time_without_profiler
from npu_tts.tracing import notes

CAPTURE_SECONDS = 30  # how long a capture may take to appear, after the server says that it has stopped
_TIMEOUT = httpx.Timeout(1800, connect=10)  # the server parses the recording as it stops, which takes minutes
_CONFIG = "profiler_config: {profiler: torch, torch_profiler_dir: DIR, torch_profiler_with_stack: false}"


def connect(url: str, api_key: str | None = None) -> SpeechClient:
    address = server_url(url)
    is_remote = address.host not in ("localhost", "127.0.0.1", "::1")
    return SpeechClient(address, api_key, _TIMEOUT, trust_env=is_remote)


@contextmanager
def profiling(client: SpeechClient, stage: int) -> Iterator[None]:
    body = {"stages": [stage]}
    try:
        client.post("/start_profile", body)
    except Refused as error:
        if error.status != 404:
            raise
        raise InputError(f"The server has no profiler routes. Add this to the stage's YAML: {_CONFIG}") from None
    try:
        yield
    except BaseException:
        with suppress(NpuTtsError):  # a server that keeps recording fills its disk
            client.post("/stop_profile", body)
        raise
    client.post("/stop_profile", body)


def _new_captures(folder: Path, before: list[Path], stage: int) -> list[Path]:
    deadline = time.monotonic() + CAPTURE_SECONDS
    while True:
        time.sleep(0.25)
        found = [capture for capture in captures_in(folder) if capture not in before]
        # Except on Ascend, the server compresses its trace in the background, and both files exist meanwhile.
        if found and not any(capture.with_suffix("") in found for capture in found if capture.suffix == ".gz"):
            return found
        if time.monotonic() > deadline:
            raise NpuTtsError(
                f"No new capture appeared in {folder}. The server answers SUCCESS even after a failure. Check that it "
                f"has a stage {stage} and that this folder is that stage's torch_profiler_dir, and read its log."
            )


def record(
    client: SpeechClient, request: dict[str, Any], stage: int, source: Path, output: Path, warmup: int
) -> list[Path]:
    """Copies each replica's new capture from `source`, the stage's torch_profiler_dir, to `output`."""
    unprofiled = time_without_profiler(lambda: client.stream(request), warmup)
    before = captures_in(source)
    with profiling(client, stage):
        recorded = time_request(lambda: client.stream(request))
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
