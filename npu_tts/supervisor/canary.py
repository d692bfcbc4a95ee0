"""Canaries: test requests that a server must answer with real, complete audio before we call it ready."""

import io
import re
import wave
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from npu_tts.config import models
from npu_tts.errors import SynthesisError
from npu_tts.platform.speech_client import BrokenStream, Refused, SpeechClient, data_url

TEXT = "This is a short test of the speech server."
CLIP_SECONDS = 1.5, 3.2  # one card handled a first clip length, and failed on a second (vllm-omni PR 4841)
# TEXT takes about 3 s to speak. A request is capped at the longer of these two, and a model that reaches the cap is
# one that does not stop. Random checkpoints end within the cap too. An unknown frame rate is taken to be 50.
_CAP_SECONDS, _CAP_FRAMES, _USUAL_FRAME_RATE = 20, 256, 50.0
_MOST_FRAMES = 4096  # the limit of the speech API
_RATE = 24000  # of the clips, and of audio that does not state its own
_SILENCE = 1e-3  # of full scale
_LEAST_SAMPLES = 1280  # the shortest frame of any model
_FINISH_HEADER = "X-NPU-TTS-Finish-Reason"
_NO_END = re.compile("had not ended|did not emit codec EOS")  # in our engine's error, and in stock's


class Endless(SynthesisError):
    """The speech did not end by itself, so a limit cut it off."""


@dataclass(frozen=True)
class Canary:
    name: str
    body: dict[str, Any]
    too_long: float  # in seconds. Stock vLLM-Omni does not report that a speech reached its cap
    must_end: bool = True


def _clip(seconds: float) -> str:
    """A hum with a voice's pitch and harmonics."""
    times = np.arange(int(seconds * _RATE)) / _RATE
    phase = 2 * np.pi * 140 * times + 6 * np.sin(2 * np.pi * 1.3 * times)
    hum = sum(np.sin(n * phase) / n for n in range(1, 12)) * (0.6 + 0.4 * np.sin(2 * np.pi * 3 * times))
    with wave.open(data := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, _RATE, 0, "NONE", ""))
        file.writeframes((4000 * hum).astype("<i2").tobytes())
    return data_url(data.getvalue())


def requests(model: models.Model) -> Iterator[Canary]:
    """The first request is the warm-up."""
    return _requests(model.frame_rate, model.needs, model.task_type, model.clones)


def guesses() -> list[list[Canary]]:
    """For a model that we do not know: one set of requests for each kind of known model, the simplest first."""
    kinds = dict.fromkeys([(None, None), *((model.needs, model.task_type) for model in models.every_model())])
    return [list(_requests(None, needs, task_type, clones=False)) for needs, task_type in kinds]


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
    # With a transcript, the clip goes through the codec too. A hum is not speech, so a good model may not stop.
    for seconds in CLIP_SECONDS if clones else ():
        cloning = body | {"ref_audio": _clip(seconds), "ref_text": "Hmm."}
        yield Canary(f"cloning, {seconds} s clip", cloning, too_long, must_end=False)


class Checker:
    """Sends canaries and checks their audio."""

    def __init__(self, client: SpeechClient) -> None:
        self._client = client
        self._bytes_per_second = 2 * _RATE  # a raw stream has the rate of the WAV file before it

    def check(self, canary: Canary) -> int:
        """Returns the number of samples. The caller sets the deadline, because a slow trickle never times out."""
        try:
            reply = self._client.speak(canary.body)
        except (SynthesisError, Refused) as error:
            if isinstance(error, BrokenStream) and canary.body.get("stream"):
                raise Endless(f"{error} That happens when a speech fails or does not end.") from None
            if _NO_END.search(str(error)):
                raise Endless(str(error)) from None
            raise
        self._bytes_per_second = reply.bytes_per_second or self._bytes_per_second
        audio, seconds = np.frombuffer(reply.pcm, "<i2", len(reply.pcm) // 2), len(reply.pcm) / self._bytes_per_second
        if len(audio) < _LEAST_SAMPLES:
            raise SynthesisError(f"It got only {len(audio)} samples.")
        if audio.std() < _SILENCE * 32768:
            raise SynthesisError("Its audio is silent.")
        if reply.headers.get(_FINISH_HEADER) == "length" or seconds > canary.too_long:
            raise Endless(f"One short sentence was cut off after {seconds:.0f} s, so the model does not stop.")
        return len(audio)
