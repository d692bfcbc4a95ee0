"""Translates the speech API's fields for VoxCPM. vLLM-Omni's adapter still checks them and stores the voices."""

from typing import Any, ClassVar, cast

from safetensors.torch import load_file
from vllm_omni.entrypoints.openai.tts_adapters.capabilities import load_precomputed_speakers
from vllm_omni.entrypoints.openai.tts_adapters.voxcpm2 import VoxCPM2Adapter
from vllm_omni.utils.speaker_cache import validate_voxcpm2_profile

from npu_tts.errors import InputError
from npu_tts.models import EncodedClip, Request
from npu_tts.models.voxcpm.frontend import OPTIONS, VoxFrontend
from npu_tts.serving.adapter import EngineAdapter

_SAVED_PARTS = {"reference": "ref_audio_feat", "continuation": "audio_feat"}  # ours, and their names in a profile


class VoxCPMAdapter(EngineAdapter, VoxCPM2Adapter):
    model_archs: frozenset[str] = frozenset()  # vLLM-Omni's own pipeline keeps its own adapter
    request_options = OPTIONS
    other_names: ClassVar[dict[str, str]] = {"cfg_value": "guidance", "retry_badcase_max_times": "attempts"}

    async def translate(self, request: Any, defaults: Any) -> Request:
        if {"flow_steps", "inference_timesteps"} & set(request.extra_params or ()):
            raise InputError("""flow_steps is fixed at start-up. Serve with --hf-overrides '{"flow_steps": N}'.""")
        own_transcript = request.ref_text
        if self.take_uploaded_voice(request) and cast(VoxFrontend, self._frontend).config.version == 2:
            request.ref_text = own_transcript  # as on stock vLLM-Omni, an upload's transcript is not used
        options, transcript = self.extra_options(request), self.transcript(request)
        clip: Any = None
        if request.ref_audio is not None:
            clip = await self.fetch_clip(request.ref_audio)
        elif profile := self.capabilities.precomputed_speakers.get(request.voice):
            saved = load_file(profile["file_path"])
            clip = EncodedClip({part: saved[key].float().numpy() for part, key in _SAVED_PARTS.items() if key in saved})
            continues = profile["mode"] != "reference"
            transcript = (profile.get("prompt_text") or profile.get("ref_text")) if continues else None
            options["with_reference"] = profile["mode"] == "ref_continuation"
        return Request(
            request.input,
            language=request.language,
            instruct=request.instructions,
            ref_audio=clip,
            ref_text=transcript,
            options=options,
        )

    async def warmup(self) -> None:
        """The engine warmed up as it loaded."""

    def _load_precomputed_speakers(self) -> dict[str, dict[str, Any]]:
        """The manifest has the name of vLLM-Omni's adapter, and not ours."""
        return load_precomputed_speakers(
            self.ctx.engine_client, expected_model_type=VoxCPM2Adapter.name, validate_profile=validate_voxcpm2_profile
        )
