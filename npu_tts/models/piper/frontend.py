"""Checks a request against the voice and builds its prompt. All of it runs on the host."""

import math
from dataclasses import dataclass, replace
from difflib import get_close_matches
from numbers import Real
from pathlib import Path

from npu_tts.errors import InputError
from npu_tts.models.interface import Frontend, Prompt, Request
from npu_tts.models.languages import language_name
from npu_tts.models.piper.phonemes import Phonemizer
from npu_tts.models.piper.voice import read_voice
from npu_tts.tracing import stage

_RANGES = {"noise_scale": (0, 2), "noise_w": (0, 2), "length_scale": (0.1, 10)}
OPTIONS = tuple(_RANGES)
_RUNAWAY_FRAMES_PER_ID, _RUNAWAY_FRAMES = 2, 32  # usual speech takes a third of a frame for an id
_NAMES_SHOWN = 20


@dataclass(frozen=True)
class PiperPrompt(Prompt):
    sentences: list[list[int]]  # phoneme ids. The decoder gets one sentence at a time
    speaker: int
    noise_scale: float
    noise_w: float
    length_scale: float
    number: int = 0  # of the first sentence, which with the seed decides its noise
    # It divides the whole durations. `length_scale` acts before they are rounded up, so 0.5 is only 1.7 times as fast.
    speed: float = 1.0

    def split(self) -> tuple["PiperPrompt", ...]:
        per_id = math.ceil(_RUNAWAY_FRAMES_PER_ID * self.length_scale / self.speed)
        return tuple(
            replace(self, sentences=[ids], number=number, runaway_frames=_RUNAWAY_FRAMES + per_id * len(ids))
            for number, ids in enumerate(self.sentences, self.number)
        )


class PiperFrontend(Frontend):
    controls_speed = True
    fastest_speed = 1.15  # beyond this its phonemes get too short to understand, so the engine stretches the rest

    def __init__(self, checkpoint: Path) -> None:
        voice = read_voice(checkpoint)
        self._settings, self._phonemizer = (settings := voice.settings), Phonemizer(voice)
        own = [settings.dataset or voice.file.stem, voice.file.stem] if settings.num_speakers <= 1 else []
        self._speakers = dict.fromkeys(["default", *own], settings.default_speaker_id) | settings.speaker_id_map
        self.voices = tuple(self._speakers)
        spoken = [(settings.language or {}).get(key) for key in ("name_english", "code", "family")]
        self._languages = [*dict.fromkeys(str(name) for name in (*spoken, settings.espeak.voice) if name)]
        self.language = language_name(self._languages[0])

    @stage("text preparation")
    def prepare(self, request: Request) -> PiperPrompt:
        self._check(request)
        speaker = self._speaker(request.voice)
        noise_scale, noise_w, length_scale = (self._scale(request, name) for name in OPTIONS)
        if not (sentences := self._phonemizer(request.text)):
            raise InputError(f"The text has no word that this voice can speak. It speaks {self._languages[0]}.")
        return PiperPrompt(
            length=0,  # it fills no KV cache
            seed=request.draw_seed(),
            max_frames=request.max_frames,
            runaway_frames=0,  # `split` gives each sentence its own
            sentences=sentences,
            speaker=speaker,
            noise_scale=noise_scale,
            noise_w=noise_w,
            length_scale=length_scale,
            speed=min(float(request.speed or 1), self.fastest_speed),
        )

    def by_sentence(self, request: Request) -> bool:
        return True

    def _check(self, request: Request) -> None:
        request.check_options("Piper", OPTIONS)
        if request.ref_audio is not None or request.ref_text:
            raise InputError("Piper cannot clone a voice. Leave the reference audio and its transcript out.")
        if request.instruct:
            raise InputError("Piper takes no instructions. Its options are length_scale, noise_scale and noise_w.")
        if request.language and _plain(request.language) not in map(_plain, ("auto", *self._languages)):
            raise InputError(f"This voice speaks only {self._languages[0]}, not {request.language!r}.")

    def _speaker(self, voice: str | None) -> int:
        """Names are tried before ids, because many corpora use numbers as their speakers' names."""
        name, count = (voice or "default").strip(), max(1, self._settings.num_speakers)
        folded = {known.lower(): speaker for known, speaker in self._speakers.items()}
        if (speaker := self._speakers.get(name, folded.get(name.lower()))) is not None:
            return speaker
        if name in map(str, range(count)):
            return int(name)
        names = ", ".join(self.voices)
        if len(self.voices) > _NAMES_SHOWN:
            names = ", ".join(get_close_matches(name[:100], self.voices, _NAMES_SHOWN, cutoff=0)) + " and more"
        raise InputError(f"Unknown voice {voice!r}. Use {names}" + f", or a number below {count}" * (count > 1) + ".")

    def _scale(self, request: Request, name: str) -> float:
        usual = 0.0 if request.greedy and name != "length_scale" else getattr(self._settings.inference, name)
        value, (least, most) = request.options.get(name, usual), _RANGES[name]
        if isinstance(value, bool) or not isinstance(value, Real) or not least <= value <= most:  # type: ignore[operator]
            raise InputError(f"{name} must be a number from {least} to {most}, not {value!r}.")
        return float(value)


def _plain(language: str) -> str:
    return language_name(language).strip().lower().replace("_", "-")
