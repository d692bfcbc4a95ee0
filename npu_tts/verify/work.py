"""The requests on which a checkpoint is verified. Its frontend says which of them it accepts."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count, cycle, islice, product
from typing import Any

import numpy as np

from npu_tts.bench.work import ENGLISH, TEXTS, texts_for
from npu_tts.engine.audio import read_clip
from npu_tts.engine.synthesizer import accepts, prepare
from npu_tts.errors import InputError
from npu_tts.models import Clip, Family, Frontend, Prompt, Request
from npu_tts.models.clips import MAX_SECONDS
from npu_tts.models.interface import MAX_TEXT_CHARACTERS

_INSTRUCTION = "A calm, clear voice, at an even pace."
_TRANSCRIPT = "Ah, oh."
_PAUSE_SECONDS = 0.7


def _hum(seconds: float = 1.5, rate: int = 24000) -> Clip:
    """A synthetic clip to clone from: the harmonics of a pitch that rises and falls."""
    time = np.arange(int(seconds * rate)) / rate
    phase = 2 * np.pi * (140 * time + 4 * np.sin(5 * time))
    wave = sum(np.sin(n * phase) / n for n in range(1, 25)) * np.sin(np.pi * time / seconds)
    return Clip((0.15 * wave).astype(np.float32), rate)


def _of_another_length(clip: Clip) -> Clip:
    """Add a pause, so that the transcript stays right. A clip that would become too long is shortened instead."""
    pause = int(_PAUSE_SECONDS * clip.rate)
    if len(clip.samples) + pause > MAX_SECONDS * clip.rate:
        return Clip(clip.samples[:-pause], clip.rate)
    return Clip(np.concatenate([clip.samples, np.zeros_like(clip.samples[:pause])]), clip.rate)


class Work:
    """`voices` holds the settings for each kind of request. The first holds the user's, or the simplest that work."""

    def __init__(self, frontend: Frontend, settings: dict[str, Any], seed: int) -> None:
        self._frontend, self._seeds = frontend, count(seed)
        clip = read_clip(settings["ref_audio"]) if "ref_audio" in settings else _hum()
        if settings:
            usual = settings | ({"ref_audio": clip} if "ref_audio" in settings else {})
            prepare(frontend, Request.of(TEXTS[0], **usual))
        else:
            usual = self._simplest([{}, {"instruct": _INSTRUCTION}, {"ref_audio": clip}])
        self.voices: dict[str, dict[str, Any]] = {"usual voice": usual}
        self._texts = texts_for(lambda text: accepts(frontend, Request.of(text, **usual)))
        self.clip = None
        if self._clones():
            self.clip = "given" if "ref_audio" in settings else "synthetic"
            cloning = {"ref_audio": clip, "ref_text": settings.get("ref_text", _TRANSCRIPT)}
            self.voices["cloned"] = cloning
            self.voices["cloned, other clip length"] = cloning | {"ref_audio": _of_another_length(clip)}

    def longest_prompt(self) -> int:
        """The largest number of positions that the prompt of any `request` takes."""
        texts = (self._text(100 * len(self._texts) + place) for place in range(len(self._texts)))
        requests = (Request.of(text, **settings) for text, settings in product(texts, self.voices.values()))
        return max(prepare(self._frontend, request).overhead for request in requests)

    def request(self, index: int, frames: int | None, voice: str = "usual voice") -> Request:
        """Each request gets a new seed."""
        return Request.of(self._text(index), seed=next(self._seeds), max_frames=frames, **self.voices[voice])

    def rows(self, size: int, frames: int) -> list[Request]:
        """A batch of different texts that uses each voice in turn."""
        voices = list(self.voices)
        return [self.request(size + row, frames, voices[row % len(voices)]) for row in range(size)]

    def long(self, over: int, within: int, frames: int, family: Family) -> Request | None:
        """A request whose prompt takes more than `over` positions, and at most `within`."""
        short = self.request(0, frames)
        for options in ({}, family.long_prompt_options):
            with suppress(InputError):
                for text in self._growing():
                    request = replace(short, text=text, options=options)
                    prompt = prepare(self._frontend, request)
                    if over < prompt.length and prompt.overhead <= within:
                        return request
        return None

    def sentences(self, length_of: Callable[[Prompt], int], over: int, within: int, frames: int) -> list[Request]:
        """The shortest and the longest one-sentence request with a prompt length above `over` and up to `within`."""
        words, fitting = re.sub(r"[^\w ]", "", " ".join(ENGLISH)).split(), []
        for size in range(1, within + 1):
            request = replace(self.request(0, frames), text=" ".join(islice(cycle(words), size)))
            first, *rest = prepare(self._frontend, request).split()
            if rest or length_of(first) > within:
                break
            fitting += [request] * (length_of(first) > over)
        return fitting[:1] + fitting[1:][-1:]

    def _text(self, index: int) -> str:
        """The texts differ from their first word on, because a few frames may read no more than that word."""
        lap, place = divmod(index, len(self._texts))
        return f"{lap}. {self._texts[place]}" if lap else self._texts[place]

    def _growing(self) -> Iterator[str]:
        text = TEXTS[0]
        for index in count(1):
            if len(text) > MAX_TEXT_CHARACTERS:
                return
            yield text
            text += f" {self._text(index)}"

    def _simplest(self, candidates: list[dict[str, Any]]) -> dict[str, Any]:
        for settings in candidates[:-1]:
            if accepts(self._frontend, Request.of(TEXTS[0], **settings)):
                return settings
        prepare(self._frontend, Request.of(TEXTS[0], **candidates[-1]))
        return candidates[-1]

    def _clones(self) -> bool:
        try:
            return self._frontend.clips is not None
        except InputError:
            return False
