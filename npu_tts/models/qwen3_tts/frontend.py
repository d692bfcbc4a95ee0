"""Checks a request against the checkpoint and builds its prompt. All of it runs on the host."""

import math
from dataclasses import asdict, replace
from pathlib import Path

from tokenizers import Tokenizer

from npu_tts.errors import InputError
from npu_tts.layers.sampler import Sampling
from npu_tts.models.clips import ClipEncoder
from npu_tts.models.interface import SLOW_SECONDS_PER_TOKEN, Request
from npu_tts.models.qwen3_tts.clips import Qwen3ClipEncoder
from npu_tts.models.qwen3_tts.config import TASKS, Config, read_config
from npu_tts.models.qwen3_tts.prompt import Position, Qwen3Prompt, body, opening
from npu_tts.models.text import added_tokens, read_qwen2_tokenizer
from npu_tts.tracing import stage

FIRST_OPTIONS = ("temperature", "top_k", "top_p", "repetition_penalty")
REST_OPTIONS = ("temperature", "top_k", "top_p")
_OPTIONS = (*FIRST_OPTIONS, *(f"predictor_{name}" for name in REST_OPTIONS), "whole_text", "force_instruct")

# Speech that is longer than these limits is a runaway. vLLM-Omni uses the same limits.
_RUNAWAY_FRAMES = 192
_RUNAWAY_FRAMES_PER_TOKEN = 12
_LAST_MARKER = 151_675  # the id of the last added token in the releases


def read_tokenizer(folder: Path, config: Config) -> Tokenizer:
    """Tags that a fine-tune has added are single tokens. The releases' own added tokens stay plain text."""
    tags = {tag: number for tag, number in added_tokens(folder).items() if number > _LAST_MARKER}
    if beyond := [tag for tag, number in tags.items() if number >= config.text_vocab]:
        raise InputError(f"The tokenizer in {folder} adds {beyond[0]}, for which the model has no embedding.")
    return read_qwen2_tokenizer(folder, tags)


class Qwen3Frontend:
    normalizes = controls_speed = False
    pass_tokens: int | None = None

    def __init__(self, folder: Path) -> None:
        self.config = read_config(folder)
        self._tokenizer = read_tokenizer(folder, self.config)
        self._clips = Qwen3ClipEncoder(folder, self.config) if self.config.speaker else None
        codec = self.config.codec
        frame_rate = codec.sample_rate / math.prod((*codec.upsamplers, *codec.strides))
        self.frames_per_token = round(SLOW_SECONDS_PER_TOKEN * frame_rate)

    @property
    def clips(self) -> ClipEncoder:
        if self._clips is None:
            task = TASKS[self.config.task]
            raise InputError(f"A {task} checkpoint cannot clone a voice. Use Qwen3-TTS-12Hz-0.6B-Base or 1.7B-Base.")
        return self._clips

    @stage("text preparation")
    def prepare(self, request: Request) -> Qwen3Prompt:
        config = self.config
        self._check_task(request)
        first, rest = self._sampling(request)
        voice = self._voice(request.voice)
        language = self._language(request.language, voice)
        ref_text = request.ref_text
        cloning = request.ref_audio is not None or ref_text
        vector = self.clips.part(request.ref_audio, "speaker").tolist() if cloning else None
        ref_codes = self.clips.part(request.ref_audio, "codes").tolist() if ref_text else []

        positions: list[Position] = []
        if request.instruct:
            turn = [*self._turn("user", request.instruct), config.tokens.im_end, *self._encode("\n")]
            positions += [(token, []) for token in turn]
        turn = self._turn("assistant", request.text)
        role, text = turn[:3], turn[3:]
        transcript = self._turn("assistant", ref_text)[3:] if ref_text else []
        speaker = config.blank_row + 1 if cloning else config.voices.get(voice or "")
        whole_text = request.options.get("whole_text", config.task != "base")
        spoken, trailing = body(config, transcript + text, ref_codes, whole_text)
        positions += opening(config, role, language, speaker) + spoken

        return Qwen3Prompt(
            length=len(positions),
            seed=request.draw_seed(),
            max_frames=request.max_frames,
            runaway_frames=max(_RUNAWAY_FRAMES, _RUNAWAY_FRAMES_PER_TOKEN * len(text)),
            text_ids=[token for token, _ in positions] + trailing,
            codec_rows=[rows for _, rows in positions],
            speaker=vector,
            ref_codes=ref_codes,
            first_sampling=asdict(first),
            rest_sampling=asdict(rest),
            code_offsets=list(config.code_offsets),
            retries=int(bool(cloning) and not (first.greedy and rest.greedy)),
        )

    def count_tokens(self, text: str) -> int:
        return len(self._encode(text))

    def fixes_voice(self, request: Request) -> bool:
        return self.config.task != "voice_design"

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids

    def _turn(self, role: str, text: str) -> list[int]:
        """Return the three tokens that open a chat turn, and then the text."""
        return [self.config.tokens.im_start, *self._encode(f"{role}\n{text}")]

    def _check_task(self, request: Request) -> None:
        task, instructed = self.config.task, bool(request.instruct)
        this = f"This is a {TASKS[task]} checkpoint"
        request.check_options("Qwen3-TTS", _OPTIONS)
        if task != "custom_voice" and request.voice:
            raise InputError(f"{this}, which has no preset voices. Use a CustomVoice checkpoint.")
        if task == "base" and request.ref_audio is None:
            raise InputError(f"{this}, which clones a voice. Give it reference audio, or use a CustomVoice checkpoint.")
        if task == "voice_design" and not instructed:
            raise InputError(f"{this}, which needs an instruction that describes the voice.")
        obeys = task == "voice_design" or (task == "custom_voice" and self.config.size != "0b6")
        if instructed and not obeys and not request.options.get("force_instruct"):
            raise InputError(
                "This checkpoint was not made to follow instructions. Use Qwen3-TTS-12Hz-1.7B-CustomVoice or "
                "1.7B-VoiceDesign, or leave the instruction out."
            )

    def _sampling(self, request: Request) -> tuple[Sampling, Sampling]:
        def merged(default: Sampling, prefix: str, names: tuple[str, ...]) -> Sampling:
            given = {name: value for name in names if (value := request.options.get(prefix + name)) is not None}
            chosen = replace(default, **given)
            return replace(chosen, temperature=0.0) if request.greedy else chosen

        rest = merged(self.config.rest_sampling, "predictor_", REST_OPTIONS)
        if rest.top_k < 1 and not rest.greedy:
            raise InputError("predictor_top_k cannot be switched off. Give a value from 1 to 1024.")
        return merged(self.config.first_sampling, "", FIRST_OPTIONS), rest

    def _voice(self, name: str | None) -> str | None:
        """The default is the checkpoint's first voice, as in vLLM-Omni."""
        voices = self.config.voices
        if self.config.task != "custom_voice":
            return None
        if name and name.lower() not in voices:
            raise InputError(f"Unknown voice {name!r}. Use one of: {', '.join(sorted(voices))}.")
        return name.lower() if name else next(iter(voices), None)

    def _language(self, name: str | None, voice: str | None) -> int | None:
        languages, wanted = self.config.languages, (name or "auto").lower()
        if wanted != "auto" and wanted not in languages:
            raise InputError(f"Unknown language {name!r}. Use one of: auto, {', '.join(sorted(languages))}.")
        if voice and wanted in ("auto", "chinese"):
            wanted = self.config.dialects.get(voice, wanted)
        return languages.get(wanted)
