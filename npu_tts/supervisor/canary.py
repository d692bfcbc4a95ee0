"""Requests that a server must answer with real audio, and bring to an end, before it is called ready."""

import base64
import io
import re
import time
import wave
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx
import numpy as np

from npu_tts.config import models
from npu_tts.errors import SynthesisError
from npu_tts.supervisor.arguments import Endpoint

TEXT = "This is a short test of the speech server."
CLIP_SECONDS = 1.5, 3.2  # a second length has faulted a card that took the first (vllm-omni PR 4841)
# Speech of TEXT takes about 3 s. The cap is the longer of these, and a model that reaches it does not stop.
# Random checkpoints end within it too. Where the frame rate is unknown, it is taken to be 50.
_CAP_SECONDS, _CAP_FRAMES, _USUAL_FRAME_RATE = 20, 256, 50.0
_MOST_FRAMES = 4096  # that the speech API takes
_RATE = 24000  # of the clips, and of audio that does not state its own
_SILENCE = 1e-3  # of full scale
_LEAST_SAMPLES = 1280  # the shortest frame of any model
_FINISH_HEADER = "X-NPU-TTS-Finish-Reason"
_NO_END = re.compile("had not ended|did not emit codec EOS")  # in our engine's error, and in stock's


class Endless(SynthesisError):
    """The speech went on until a cap or a guard cut it."""


class Refused(SynthesisError):
    """The server does not take a request of this form."""


@dataclass(frozen=True)
class Canary:
    name: str
    body: dict[str, Any]
    too_long: float  # seconds. Stock answers a speech that reached its cap like a whole one
    must_end: bool = True


def _clip(seconds: float) -> str:
    """A hum with a voice's pitch and harmonics."""
    times = np.arange(int(seconds * _RATE)) / _RATE
    phase = 2 * np.pi * 140 * times + 6 * np.sin(2 * np.pi * 1.3 * times)
    hum = sum(np.sin(n * phase) / n for n in range(1, 12)) * (0.6 + 0.4 * np.sin(2 * np.pi * 3 * times))
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, _RATE, 0, "NONE", ""))
        file.writeframes((4000 * hum).astype("<i2").tobytes())
    return "data:audio/wav;base64," + base64.b64encode(data.getvalue()).decode()


def requests(model: models.Model) -> Iterator[Canary]:
    """The first is the warm-up."""
    return _requests(model.frame_rate, model.needs, model.task_type, model.clones)


def guesses() -> list[list[Canary]]:
    """For a model that we do not know: the requests for each form that a known one needs, the plain form first."""
    forms = dict.fromkeys([(None, None), *((model.needs, model.task_type) for model in models.every_model())])
    return [list(_requests(None, needs, task_type, clones=False)) for needs, task_type in forms]


def _requests(frame_rate: float | None, needs: str | None, task_type: str | None, clones: bool) -> Iterator[Canary]:
    frame_rate = frame_rate or _USUAL_FRAME_RATE
    cap = min(max(_CAP_FRAMES, round(_CAP_SECONDS * frame_rate)), _MOST_FRAMES)
    too_long = 0.95 * cap / frame_rate
    body: dict[str, Any] = {"input": TEXT, "response_format": "wav", "max_new_tokens": cap}
    if task_type:
        body["task_type"] = task_type
    if needs == "instruct":
        body["instructions"] = "A calm, clear voice."
    usual = body | ({"ref_audio": _clip(CLIP_SECONDS[0]), "x_vector_only_mode": True} if needs == "ref_audio" else {})
    yield Canary("warm-up", usual, too_long)
    yield Canary("plain", usual, too_long)
    yield Canary("streamed", usual | {"response_format": "pcm", "stream": True, "stream_format": "audio"}, too_long)
    # With a transcript, the clip goes through the codec too. A hum is no speech, so a sound model may run on.
    for seconds in CLIP_SECONDS if clones else ():
        cloning = body | {"ref_audio": _clip(seconds), "ref_text": "Hmm."}
        yield Canary(f"cloning, {seconds} s clip", cloning, too_long, must_end=False)


class Client:
    def __init__(self, endpoint: Endpoint) -> None:
        # This is the server that we started, so its certificate need not name the address that we reach it by.
        transport = httpx.HTTPTransport(uds=endpoint.socket_path, verify=False)
        headers = {"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {}
        self._http = httpx.Client(base_url=endpoint.url, transport=transport, headers=headers, trust_env=False)
        self._rate = _RATE

    def close(self) -> None:
        self._http.close()

    def is_up(self) -> bool:
        try:
            return self._http.get("/health", timeout=2).status_code == 200
        except httpx.HTTPError:
            return False

    def health(self) -> httpx.Response:
        """The answer of /health, however long it takes to get one."""
        while True:
            try:
                return self._http.get("/health", timeout=None)
            except httpx.HTTPError:
                time.sleep(1)

    def speak(self, canary: Canary) -> int:
        """How many samples came. It has no deadline of its own: a trickle would outlast any read timeout."""
        response, data = None, bytearray()
        try:
            with self._http.stream("POST", "/v1/audio/speech", json=canary.body, timeout=None) as response:
                for piece in response.iter_bytes():
                    data += piece
        except httpx.HTTPError as error:
            if data and canary.body.get("stream"):
                raise Endless("its stream broke off, as it does when a speech fails or does not end") from None
            raise SynthesisError(f"its connection broke ({error!r})") from None
        if response.status_code != 200 or "json" in response.headers.get("content-type", ""):
            text = data.decode(errors="replace")
            kind = (
                Endless if _NO_END.search(text) else Refused if response.status_code in (400, 422) else SynthesisError
            )
            raise kind(f"it was answered with {response.status_code}: {text[:500]!r}")
        audio = self._samples(bytes(data))
        if len(audio) < _LEAST_SAMPLES:
            raise SynthesisError(f"it got only {len(audio)} samples")
        if audio.std() < _SILENCE:
            raise SynthesisError("its audio is silent")
        if response.headers.get(_FINISH_HEADER) == "length" or len(audio) / self._rate > canary.too_long:
            raise Endless(f"the model does not stop: one short sentence was cut after {len(audio) / self._rate:.0f} s")
        return len(audio)

    def _samples(self, data: bytes) -> np.ndarray:
        """A raw stream has the rate of the WAV file before it."""
        if data.startswith(b"RIFF"):
            try:
                with wave.open(io.BytesIO(data)) as file:
                    self._rate, data = file.getframerate(), file.readframes(file.getnframes())
            except (wave.Error, EOFError) as error:
                raise SynthesisError(f"its WAV file cannot be read ({error!r})") from None
        return np.frombuffer(data, "<i2", len(data) // 2) / 32768
