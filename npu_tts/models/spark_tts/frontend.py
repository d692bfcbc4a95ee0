"""Checks a request against the checkpoint and builds its prompt. All of it runs on the host."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from npu_tts.errors import InputError
from npu_tts.layers.sampler import Sampling
from npu_tts.models import language
from npu_tts.models.interface import SLOW_SECONDS_PER_TOKEN, Request
from npu_tts.models.spark_tts import PORT
from npu_tts.models.spark_tts.clips import SparkClipEncoder
from npu_tts.models.spark_tts.config import codec_folder, language_folder, read_config
from npu_tts.models.spark_tts.prompt import SparkPrompt
from npu_tts.models.text import read_tokenizer
from npu_tts.profiler import stage

_SAMPLING, _LABELS = tuple(vars(Sampling())), ("pitch", "speed")
OPTIONS = *_SAMPLING, *_LABELS
_LEVELS = ("very_low", "low", "moderate", "high", "very_high")
_GRACE = 250  # frames that any text may take


class SparkFrontend:
    voices = ("female", "male")

    def __init__(self, folder: Path) -> None:
        self._folder, self._home = folder, codec_folder(folder)
        self._config = config = read_config(self._home)
        self._tokenizer = read_tokenizer(language_folder(folder) / "tokenizer.json")
        self._sampling = replace(language.read_config(language_folder(folder)).sampling, **PORT.sampling)
        self.frames_per_token = round(SLOW_SECONDS_PER_TOKEN * config.sample_rate / config.frame_samples)

    @cached_property
    def clips(self) -> SparkClipEncoder:
        return SparkClipEncoder(self._folder, self._home, self._config)

    @stage("text preparation")
    def prepare(self, request: Request) -> SparkPrompt:
        self._check(request)
        voice, clip = (request.voice or "default").strip().lower(), request.ref_audio
        speaker = f"{voice}: " if voice.isascii() and voice.isdecimal() else ""
        style = self._style(request, voice, described=clip is None and not speaker)
        sampling = replace(self._sampling, **{key: request.options[key] for key in _SAMPLING if key in request.options})
        return SparkPrompt(
            length=0,  # it counts its own tokens
            seed=request.draw_seed(),
            max_frames=request.max_frames,
            runaway_frames=_GRACE + 2 * self.frames_per_token * self.count_tokens(request.text),
            text=self._encode(speaker + (request.ref_text or "") + request.text),
            style=style,
            voice=[] if clip is None else self.clips.part(clip, "voice").tolist(),
            spoken=self.clips.part(clip, "speech").tolist() if request.ref_text else [],
            voice_length=self._config.speaker_encoder.token_num,
            lookahead=self._config.lookahead,
            sampling=vars(replace(sampling, temperature=0.0) if request.greedy else sampling),
        )

    def count_tokens(self, text: str) -> int:
        return len(self._encode(text))

    def fixes_voice(self, request: Request) -> bool:
        """Under a speaker's id the model still draws the voice's codes anew."""
        return request.ref_audio is not None

    def _check(self, request: Request) -> None:
        request.check_options(PORT.title, OPTIONS)
        request.check_no_language(PORT.title)
        if request.instruct:
            raise InputError("Spark-TTS takes no instructions. Use the voice female or male, with pitch and speed.")
        request.check_transcript()

    def _style(self, request: Request, voice: str, described: bool) -> list[str]:
        """The labels of a voice that is `described`, and not given by a clip or an id."""
        if not (voice in ("default", *self.voices) or (voice.isascii() and voice.isdecimal())):
            raise InputError(f"Unknown voice {request.voice!r}. Use female, male, or a fine-tune's speaker id: 248.")
        if not described:
            if voice in self.voices or request.options.keys() & _LABELS:
                raise InputError("female, male, pitch and speed describe a new voice. A clip or an id takes none.")
            return []
        labels = [f"gender_{int(voice == 'male')}"]
        for name in _LABELS:
            if (level := request.options.get(name, "moderate")) not in _LEVELS:
                raise InputError(f"{name} must be one of {', '.join(_LEVELS)}, not {level!r}.")
            labels.append(f"{name}_label_{_LEVELS.index(level)}")
        return labels

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids
