"""The adapter that serves any port: the speech API's fields go to the `Request` fields of the same meaning."""

from typing import Any, ClassVar

from npu_tts.config.ports import Port
from npu_tts.errors import InputError
from npu_tts.models import Request
from npu_tts.models.families import family_in
from npu_tts.serving.adapter import EngineAdapter


class _PortAdapter(EngineAdapter):
    port: ClassVar[Port]

    def __init__(self, ctx: Any) -> None:
        self.family = family_in(self.port)
        super().__init__(ctx)

    async def translate(self, request: Any, defaults: Any) -> Request:
        if request.speaker_embedding is not None:
            raise InputError(f"{self.port.title} has no speaker embeddings. Give ref_audio.")
        request.voice = request.voice and request.voice.lower()  # as upstream keeps the names of uploads
        uploaded = self.take_uploaded_voice(request)
        options = {name: getattr(defaults, name) for name in self.port.sampling}
        return Request(
            request.input,
            voice=None if uploaded else request.voice,
            language=request.language,
            instruct=request.instructions,
            ref_audio=None if request.ref_audio is None else await self.fetch_clip(request.ref_audio),
            ref_text=request.ref_text,
            options=options | self.extra_options(request, self.family.request_options),
        )

    def _load_supported_speakers(self) -> list[str]:
        """Upstream would look for them in Qwen3-TTS's config."""
        return list(getattr(self._frontend, "voices", ()))

    def _load_codec_frame_rate(self) -> float:
        return self.port.releases[0].frame_rate


def adapter_for(port: Port) -> type[EngineAdapter]:
    name = f"npu_tts_{port.name}"
    facts = {"port": port, "name": name, "stage_keys": frozenset({name}), "architecture": port.architecture}
    return type(name, (_PortAdapter,), facts)
