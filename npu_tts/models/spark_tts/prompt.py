"""The order of Spark-TTS's tokens: those that a prompt gives, and those that the model adds before it speaks."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from npu_tts.models.interface import Prompt

# Kinds of token, each numbered from 0. Any other name here is that of one marker.
SPEECH, VOICE, PITCH, SPEED = "bicodec_semantic", "bicodec_global", "pitch_value", "speed_value"
_TO_STYLE = ("start_acoustic_token", PITCH, SPEED, "end_acoustic_token", "start_global_token")
_TO_SPEECH = ("end_global_token", "start_semantic_token")
KINDS = (SPEECH, VOICE, *_TO_STYLE, *_TO_SPEECH)  # the kinds that the model generates


@dataclass(frozen=True)
class SparkPrompt(Prompt):
    text: list[int]
    style: list[str]  # labels that describe a new voice
    voice: list[int]  # empty if the model picks it
    spoken: list[int]  # the codes of the speech so far
    voice_length: int
    lookahead: int
    sampling: dict[str, Any]
    alone: bool = False  # if true, it takes only the voice of the earlier speech, and does not continue it

    def __post_init__(self) -> None:
        object.__setattr__(self, "length", len(self.tokens()))
        object.__setattr__(self, "lead", len(self.preamble()) + self.lookahead)

    def tokens(self) -> list[int | str]:
        """Return text tokens as ids, and all other tokens by name."""
        content: list[int | str] = ["start_content", *self.text, "end_content"]
        if self.style:
            return ["task_controllable_tts", *content, "start_style_label", *self.style, "end_style_label"]
        given = [*(f"{VOICE}_{code}" for code in self.voice), *_TO_SPEECH] if self.voice else []
        return ["task_tts", *content, "start_global_token", *given, *(f"{SPEECH}_{code}" for code in self.spoken)]

    def preamble(self) -> tuple[str, ...]:
        """The kind of each token that the model makes before its speech."""
        return () if self.voice else (*(_TO_STYLE if self.style else ()), *[VOICE] * self.voice_length, *_TO_SPEECH)

    def after(self, latents: np.ndarray) -> "SparkPrompt":
        """The speech so far is cloned, as a clip with its transcript would be."""
        spoken = self.spoken if self.alone else self.spoken + latents[:, 0].tolist()
        return replace(self, style=[], voice=latents[-1, 1:].tolist(), spoken=spoken)
