"""Checks a request against the checkpoint and builds its prompt. All of it runs on the host."""

import math
import re
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path

import numpy as np

from npu_tts.errors import InputError
from npu_tts.models.interface import SLOW_SECONDS_PER_TOKEN, Prompt, Request
from npu_tts.models.text import read_tokenizer
from npu_tts.models.voxcpm.clips import VoxClipEncoder
from npu_tts.models.voxcpm.config import AUDIO_START, REFERENCE_END, REFERENCE_START, read_config
from npu_tts.tracing import stage

AUDIO = -1  # in the place of a token: this position holds the next patch
OPTIONS = ("guidance", "attempts", "with_reference")
# The reference implementation retries a speech of six patches per token, and stops it ten patches later.
_RETRY_PER_TOKEN, _EXTRA_PATCHES = 6, 10
_SPACE = re.compile(r"\s+")
_HAN_WORD = re.compile("[\u4e00-\u9fff]{2,}")


@dataclass(frozen=True)
class VoxPrompt(Prompt):
    tokens: list[int]
    patches: np.ndarray  # (audio positions, patch, latent)
    guidance: float
    attempts: int  # this one included
    drawn: int = 0  # patches of noise that earlier attempts took from the seed

    def retry(self, frames: int) -> "VoxPrompt | None":
        if self.max_frames or self.attempts == 1 or frames < self.runaway_frames - _EXTRA_PATCHES:
            return None
        return replace(self, attempts=self.attempts - 1, drawn=self.drawn + frames)

    def after(self, latents: np.ndarray) -> "VoxPrompt":
        tokens, patches = self.tokens + [AUDIO] * len(latents), np.concatenate([self.patches, latents])
        return replace(self, length=len(tokens), tokens=tokens, patches=patches)


class VoxFrontend:
    normalizes = controls_speed = False
    pass_tokens: int | None = None

    def __init__(self, folder: Path) -> None:
        self.config = read_config(folder)
        self.clips = VoxClipEncoder(folder, self.config)
        self._tokenizer = read_tokenizer(folder / "tokenizer.json")
        frame_rate = self.config.vae.out_rate / (self.config.patch * math.prod(self.config.vae.decoder_strides))
        self.frames_per_token = round(SLOW_SECONDS_PER_TOKEN * frame_rate)

    @stage("text preparation")
    def prepare(self, request: Request) -> VoxPrompt:
        self._check(request)
        guidance, attempts = request.options.get("guidance", 2.0), request.options.get("attempts", 3)
        if not isinstance(guidance, Real) or not math.isfinite(guidance) or not 0 <= float(guidance) <= 20:
            raise InputError(f"guidance must be a number from 0 to 20, not {guidance!r}.")
        if not isinstance(attempts, Integral) or not 1 <= int(attempts) <= 10:
            raise InputError(f"attempts must be a whole number from 1 to 10, not {attempts!r}.")
        text = _SPACE.sub(" ", f"({request.instruct.strip()}){request.text}" if request.instruct else request.text)

        tokens: list[int] = []
        patches = [np.zeros((0, self.config.patch, self.config.vae.latent), np.float32)]
        if request.ref_audio is not None and (not request.ref_text or request.options.get("with_reference")):
            patches.append(self.clips.part(request.ref_audio, "reference"))
            tokens += [REFERENCE_START, *[AUDIO] * len(patches[-1]), REFERENCE_END]
        tokens += [*self._encode((request.ref_text or "") + text), AUDIO_START]
        if request.ref_text:
            patches.append(self.clips.part(request.ref_audio, "continuation"))
            tokens += [AUDIO] * len(patches[-1])

        return VoxPrompt(
            length=len(tokens),
            seed=request.draw_seed(),
            max_frames=request.max_frames,
            runaway_frames=_RETRY_PER_TOKEN * len(self._encode(text)) + _EXTRA_PATCHES,
            tokens=tokens,
            patches=np.concatenate(patches, dtype=np.float32),
            guidance=float(guidance),
            attempts=int(attempts),
        )

    def count_tokens(self, text: str) -> int:
        return len(self._encode(_SPACE.sub(" ", text)))

    def fixes_voice(self, request: Request) -> bool:
        return request.ref_audio is not None

    def _check(self, request: Request) -> None:
        request.check_options("VoxCPM", OPTIONS)
        first, bare = self.config.version == 1, not request.ref_text or request.options.get("with_reference")
        if request.voice and request.voice.lower() != "default":
            raise InputError("VoxCPM has no preset voices. Give it reference audio, or leave the voice out.")
        request.check_no_language("VoxCPM")
        if request.greedy:
            raise InputError("VoxCPM has no greedy mode: each patch starts from noise. Give a seed to repeat a speech.")
        request.check_transcript()
        if first and request.ref_audio is not None and bare:
            raise InputError("This checkpoint clones only from a clip with its transcript. Give that, or use VoxCPM2.")
        if first and request.instruct:
            raise InputError("This checkpoint was not made to follow instructions. Use VoxCPM2.")
        if request.instruct and request.ref_text:
            raise InputError("VoxCPM2 takes an instruction or a transcript, not both. Leave one of them out.")

    def _encode(self, text: str) -> list[int]:
        """A token of several Chinese characters is split into them, and loses its word-start mark."""
        tokenizer, ids = self._tokenizer, []
        for token in tokenizer.encode(text, add_special_tokens=False).ids:
            word = tokenizer.id_to_token(token).replace("▁", "")
            if _HAN_WORD.fullmatch(word) and tokenizer.token_to_id(word) is not None:
                ids += [tokenizer.token_to_id(character) or 0 for character in word]  # 0 is <unk>
            else:
                ids.append(token)
        return ids
