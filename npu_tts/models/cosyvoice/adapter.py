"""Translates the speech API's fields for CosyVoice, so that a client of vLLM-Omni's own CosyVoice 3 needs no change."""

from dataclasses import replace
from typing import Any

from npu_tts.models import Request
from npu_tts.serving.adapter import DefaultAdapter


class CosyAdapter(DefaultAdapter):
    async def translate(self, request: Any, defaults: Any) -> Request:
        """OpenAI's clients must send a voice, and vLLM-Omni lets a clip overrule it. It also ignores the language."""
        translated = await super().translate(request, defaults)
        return replace(translated, language=None, voice=translated.voice if translated.ref_audio is None else None)
