"""Requests that a server must answer with real audio before it is called ready."""

import base64
import io
import wave
from collections.abc import Iterator
from typing import Any

import httpx
import numpy as np

from npu_tts.config import models
from npu_tts.errors import SynthesisError
from npu_tts.supervisor.arguments import Endpoint

TEXT = "This is a short test."
MAX_FRAMES = 64  # real speech of TEXT ends well before; random weights may not
CLIP_SECONDS = 1.5, 3.2  # a second length has faulted a card that took the first (vllm-omni PR 4841)
_CLIP_RATE = 24000
_SILENCE = 1e-3  # of full scale
_LEAST_SAMPLES = 1280  # the shortest frame of any model


def _clip(seconds: float) -> str:
    """A hum with a voice's pitch and harmonics."""
    time = np.arange(int(seconds * _CLIP_RATE)) / _CLIP_RATE
    phase = 2 * np.pi * 140 * time + 6 * np.sin(2 * np.pi * 1.3 * time)
    hum = sum(np.sin(n * phase) / n for n in range(1, 12)) * (0.6 + 0.4 * np.sin(2 * np.pi * 3 * time))
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, _CLIP_RATE, 0, "NONE", ""))
        file.writeframes((4000 * hum).astype("<i2").tobytes())
    return "data:audio/wav;base64," + base64.b64encode(data.getvalue()).decode()


def requests(model: models.Model | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """By name. The first is the warm-up."""
    body: dict[str, Any] = {"input": TEXT, "response_format": "pcm", "max_new_tokens": MAX_FRAMES}
    clones, needs = model is not None and model.clones, model and model.needs
    if model and model.task_type:
        body["task_type"] = model.task_type
    if needs == "instruct":
        body["instructions"] = "A calm, clear voice."
    usual = body | ({"ref_audio": _clip(CLIP_SECONDS[0]), "x_vector_only_mode": True} if needs == "ref_audio" else {})
    yield "warm-up", usual
    yield "plain", usual
    yield "streamed", usual | {"stream": True, "stream_format": "audio"}
    for seconds in CLIP_SECONDS if clones else ():  # with a transcript, so that the clip goes through the codec too
        yield f"cloning, {seconds} s clip", body | {"ref_audio": _clip(seconds), "ref_text": "Hmm."}


class Client:
    def __init__(self, endpoint: Endpoint) -> None:
        # This is the server that we started, so its certificate need not name the address that we reach it by.
        transport = httpx.HTTPTransport(uds=endpoint.socket_path, verify=False)
        headers = {"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {}
        self._http = httpx.Client(base_url=endpoint.url, transport=transport, headers=headers, trust_env=False)

    def health(self) -> int | None:
        """The status of /health, or None if nothing answers."""
        try:
            return self._http.get("/health", timeout=2).status_code
        except httpx.HTTPError:
            return None

    def speak(self, body: dict[str, Any]) -> int:
        """How many samples came. It has no deadline of its own: a trickle would outlast any read timeout."""
        try:
            response = self._http.post("/v1/audio/speech", json=body, timeout=None)
        except httpx.HTTPError as error:
            raise SynthesisError(f"its connection broke ({error!r})") from None
        if response.status_code != 200 or "json" in response.headers.get("content-type", ""):
            raise SynthesisError(f"it was answered with {response.status_code}: {response.text[:500]!r}")
        audio = np.frombuffer(response.content, "<i2", len(response.content) // 2) / 32768
        if len(audio) < _LEAST_SAMPLES:
            raise SynthesisError(f"it got only {len(audio)} samples")
        if audio.std() < _SILENCE:
            raise SynthesisError("its audio is silent")
        return len(audio)
