"""Checks a request against the checkpoint and builds its prompt. All of it runs on the host."""

from dataclasses import replace
from pathlib import Path

from npu_tts import ops
from npu_tts.errors import InputError
from npu_tts.models import language
from npu_tts.models.cosyvoice import PORT, layout
from npu_tts.models.cosyvoice.config import MOST_TOKENS, TOKEN_RATE, read_config
from npu_tts.models.cosyvoice.prompt import CosyPrompt
from npu_tts.models.cosyvoice.text import END_OF_PROMPT, cleaned, read_tokenizer
from npu_tts.models.cosyvoice.voices import CosyClipEncoder, Voice, saved_voices
from npu_tts.models.interface import SLOW_SECONDS_PER_TOKEN, Frontend, Request
from npu_tts.tracing import stage

_SAMPLING, _SWITCHES = ("temperature", "top_k", "top_p"), ("causal", "cross_lingual", "clean_text")
OPTIONS = *_SAMPLING, *_SWITCHES
_SYSTEM = "You are a helpful assistant."  # version 3 was trained with this before every text
_FEWEST, _MOST = 2, 20  # frames for each token of the text, as in the reference implementation
_RUNAWAY_FRAMES = 50  # allowed for any text, in addition


class CosyFrontend(Frontend):
    frames_per_token = round(SLOW_SECONDS_PER_TOKEN * TOKEN_RATE)
    pass_tokens, normalizes = 80, True

    def __init__(self, folder: Path) -> None:
        self._config = config = read_config(folder)
        self._tokenizer = read_tokenizer(folder / layout.LANGUAGE, config.version)
        self._saved = saved_voices(folder, config, language.read_config(folder / layout.LANGUAGE).vocabulary)
        self._by_lower_case = {name.lower(): name for name in self._saved}
        self._clips, self.voices = CosyClipEncoder(folder, config), tuple(self._saved)

    @property
    def clips(self) -> CosyClipEncoder:
        return self._clips

    @stage("text preparation")
    def prepare(self, request: Request) -> CosyPrompt:
        self._check(request)
        voice, said = self._voice(request), self._said(request.text, request)
        before, continues = self._before(request, voice)
        tokens = self.count_tokens(said.rpartition(END_OF_PROMPT)[2])
        if not tokens:
            raise InputError(f"The text has nothing to say after {END_OF_PROMPT}.")
        sampling = replace(self._config.sampling, **{k: request.options[k] for k in _SAMPLING if k in request.options})
        if sampling.top_k < 1:
            raise InputError(f"CosyVoice always samples with a top_k. Give 1 to {ops.MAX_TOP_K}.")
        return CosyPrompt(
            length=0,  # CosyPrompt computes it
            seed=request.draw_seed(),
            max_frames=request.max_frames,
            runaway_frames=_RUNAWAY_FRAMES + _MOST * tokens,
            most_frames=MOST_TOKENS - len(voice.tokens),
            text=before + self._encode(said),
            fewest_frames=_FEWEST * tokens,
            tokens=voice.tokens,
            mel=voice.mel,
            speaker=voice.speaker,
            continues=continues,
            causal=request.options.get("causal", False),
            sampling=vars(replace(sampling, temperature=0.0) if request.greedy else sampling),
        )

    def count_tokens(self, text: str) -> int:
        return len(self._encode(text))

    def owns_voice(self, name: str) -> bool:
        return name.strip().lower() in ("default", *self._by_lower_case)

    def _check(self, request: Request) -> None:
        request.check_options(PORT.title, OPTIONS)
        request.check_no_language(PORT.title)
        request.check_transcript()
        for name in _SWITCHES:
            if not isinstance(request.options.get(name, False), bool):
                raise InputError(f"{name} must be true or false, not {request.options[name]!r}.")

    def _voice(self, request: Request) -> Voice:
        """With no clip and no name, the first saved speaker speaks."""
        name = (request.voice or "default").strip()
        saved = name if name in self._saved else self._by_lower_case.get(name.lower())
        choices = f"Its saved speakers are: {', '.join(self._saved)}." if self._saved else "It has no saved speakers."
        if saved is None and name.lower() != "default":
            raise InputError(f"This CosyVoice has no voice {name!r}. {choices} Give a clip as ref_audio to clone one.")
        if request.ref_audio is not None:
            if saved and request.voice:
                raise InputError("A clip and a saved speaker each set the voice. Leave one of them out.")
            return self.clips.voice(request.ref_audio)
        if not self._saved:
            raise InputError(f"CosyVoice needs a clip to clone: give ref_audio, or --ref-audio. {choices}")
        return self._saved[saved or self.voices[0]]

    def _before(self, request: Request, voice: Voice) -> tuple[list[int], bool]:
        """The text tokens before the text, and whether they are the transcript of the clip, which is then continued."""
        third, end = self._config.version == 3, self._encode(END_OF_PROMPT)
        if instruct := (request.instruct or "").strip():
            whole = instruct if END_OF_PROMPT in instruct else f"{_SYSTEM} " * third + instruct + END_OF_PROMPT
            return self._encode(whole), False
        transcript = self._encode(self._said(request.ref_text, request)) if request.ref_text else [*voice.transcript]
        transcript = [] if request.options.get("cross_lingual") else transcript
        lacks_system = third and end[0] not in transcript and END_OF_PROMPT not in request.text
        return (self._encode(_SYSTEM) + end) * lacks_system + transcript, bool(transcript)

    def _said(self, text: str, request: Request) -> str:
        """As in the reference implementation, a text with a marker is taken as it is."""
        return cleaned(text) if request.options.get("clean_text", True) and "<|" not in text else text

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids
