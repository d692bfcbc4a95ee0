"""Checks a request against the checkpoint and builds its prompt. All of it runs on the host."""

from collections import deque
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from npu_tts.errors import InputError
from npu_tts.layers.sampler import Sampling
from npu_tts.models import language
from npu_tts.models.interface import SLOW_SECONDS_PER_TOKEN, Request
from npu_tts.models.spark_tts import PORT
from npu_tts.models.spark_tts.clips import SparkClipEncoder, check_codes
from npu_tts.models.spark_tts.config import codec_folder, read_config
from npu_tts.models.spark_tts.layout import is_fine_tune, language_folder
from npu_tts.models.spark_tts.prompt import SparkPrompt
from npu_tts.models.text import read_qwen2_tokenizer, read_tokenizer
from npu_tts.tracing import stage

_SAMPLING, _LABELS = tuple(vars(Sampling())), ("pitch", "speed")
OPTIONS = *_SAMPLING, *_LABELS, "voice_codes", "by_sentence"
_LEVELS = ("very_low", "low", "moderate", "high", "very_high")
_RUNAWAY_FRAMES = 250  # allowed for any text, in addition to the frames for each token
_LONGEST_NAME = 100
_NAMES_KEPT = 1024


def _is_id(voice: str) -> bool:
    return voice.isascii() and voice.isdecimal()


class SparkFrontend:
    normalizes = controls_speed = False
    pass_tokens: int | None = None
    voices = ("female", "male")

    def __init__(self, folder: Path, lora: str | None = None) -> None:
        self._folder, self._codec_root = folder, codec_folder(folder)
        self._config = config = read_config(self._codec_root)
        model = language_folder(folder)
        only_slow = (model / "vocab.json").exists() and not (model / "tokenizer.json").exists()
        self._tokenizer = read_qwen2_tokenizer(model, {}) if only_slow else read_tokenizer(model / "tokenizer.json")
        self._sampling = replace(language.read_config(model).sampling, **PORT.sampling)
        self._tuned = lora is not None or is_fine_tune(folder)
        self._names_in_use: deque[str] = deque(maxlen=_NAMES_KEPT)
        self.frames_per_token = round(SLOW_SECONDS_PER_TOKEN * config.sample_rate / config.frame_samples)

    @cached_property
    def clips(self) -> SparkClipEncoder:
        return SparkClipEncoder(self._folder, self._codec_root, self._config)

    @stage("text preparation")
    def prepare(self, request: Request) -> SparkPrompt:
        self._check(request)
        speaker, codes = self._speaker(request), self._voice_codes(request)
        style = self._style(request, given=bool(speaker or codes))
        sampling = replace(self._sampling, **{key: request.options[key] for key in _SAMPLING if key in request.options})
        if speaker and not self.owns_voice(speaker):
            self._names_in_use.append(speaker.lower())
        return SparkPrompt(
            length=0,  # SparkPrompt computes it
            seed=request.draw_seed(),
            max_frames=request.max_frames,
            runaway_frames=_RUNAWAY_FRAMES + 2 * self.frames_per_token * self.count_tokens(request.text),
            text=self._encode((speaker and f"{speaker}: ") + (request.ref_text or "") + request.text),
            style=style,
            voice=codes,
            spoken=self.clips.part(request.ref_audio, "speech").tolist() if request.ref_text else [],
            voice_length=self._config.speaker_encoder.token_num,
            lookahead=self._config.lookahead,
            sampling=vars(replace(sampling, temperature=0.0) if request.greedy else sampling),
            alone=self.by_sentence(request),
        )

    def count_tokens(self, text: str) -> int:
        return len(self._encode(text))

    def fixes_voice(self, request: Request) -> bool:
        """A speaker's name is not enough, because the model still samples new voice codes each time."""
        return request.ref_audio is not None or request.options.get("voice_codes") is not None

    def by_sentence(self, request: Request) -> bool:
        """Sunbird's guide, whose speakers are numbers, splits sentences. unsloth's recipe does not."""
        usual = self._tuned and _is_id((request.voice or "").strip())
        return usual if request.by_sentence is None else request.by_sentence

    def owns_voice(self, name: str) -> bool:
        """A fine-tune has no list of speakers, so we reserve all numbers and the names that requests have used."""
        name = name.strip().lower()
        return name in ("default", *self.voices) or _is_id(name) or name in self._names_in_use

    def _check(self, request: Request) -> None:
        request.check_options(PORT.title, OPTIONS)
        request.check_no_language(PORT.title)
        if request.instruct:
            raise InputError("Spark-TTS takes no instructions. Use the voice female or male, with pitch and speed.")
        request.check_transcript()

    def _speaker(self, request: Request) -> str:
        """Return the name that goes before the text, in its original case. It is empty if there is none."""
        name = (request.voice or "default").strip()
        if name.lower() in ("default", *self.voices):
            return ""
        if not (self._tuned or _is_id(name)):
            raise InputError(f"Unknown voice {name!r}. Use female or male. Only a fine-tune has named speakers.")
        if len(name) > _LONGEST_NAME or not name.isprintable():
            raise InputError(f"A speaker's name is one line of at most {_LONGEST_NAME} characters.")
        return name

    def _voice_codes(self, request: Request) -> list[int]:
        given, count = request.options.get("voice_codes"), self._config.speaker_encoder.token_num
        if given is None:
            return [] if request.ref_audio is None else self.clips.part(request.ref_audio, "voice").tolist()
        if request.ref_audio is not None:
            raise InputError("A clip and voice_codes each set the voice's codes. Leave one of them out.")
        flat = isinstance(given, list | tuple | np.ndarray) and all(map(np.isscalar, given))
        if not flat or len(given) != count:
            raise InputError(f"voice_codes must be a list of {count} numbers.")
        check_codes(codes := np.array(given), self._config.voice_codes, "voice_codes")
        return codes.tolist()

    def _style(self, request: Request, given: bool) -> list[str]:
        """Return the labels that describe a new voice.

        A fine-tune was not trained on them, so by default it gets none.
        """
        gender = (request.voice or "").strip().lower()
        asked = gender in self.voices or bool(request.options.keys() & _LABELS)
        if given and asked:
            raise InputError("female, male, pitch and speed describe a new voice. A clip, a name or an id takes none.")
        if given or (self._tuned and not asked):
            return []
        labels = [f"gender_{int(gender == 'male')}"]
        for name in _LABELS:
            if (level := request.options.get(name, "moderate")) not in _LEVELS:
                raise InputError(f"{name} must be one of {', '.join(_LEVELS)}, not {level!r}.")
            labels.append(f"{name}_label_{_LEVELS.index(level)}")
        return labels

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids
