"""Translates the speech API's fields for Qwen3-TTS. vLLM-Omni's adapter still checks them and stores the voices."""

from typing import Any, ClassVar

import numpy as np
from safetensors.torch import load_file
from vllm_omni.entrypoints.openai.tts_adapters.capabilities import load_precomputed_speakers
from vllm_omni.entrypoints.openai.tts_adapters.qwen3_tts import Qwen3TTSAdapter
from vllm_omni.utils.speaker_cache import validate_qwen3_tts_profile

from npu_tts.models import Clip, EncodedClip, Request
from npu_tts.models.qwen3_tts.frontend import FIRST_OPTIONS, REST_OPTIONS
from npu_tts.serving.adapter import EngineAdapter


class Qwen3Adapter(EngineAdapter, Qwen3TTSAdapter):
    validates_generation = False  # the engine reports a runaway itself
    request_options = (*FIRST_OPTIONS, *(f"predictor_{name}" for name in REST_OPTIONS))
    other_names: ClassVar[dict[str, str]] = {f"subtalker_{name}": f"predictor_{name}" for name in REST_OPTIONS}

    async def translate(self, request: Any, defaults: Any) -> Request:
        clip, transcript = await self._reference(request) if request.task_type == "Base" else (None, None)
        return Request(
            request.input,
            voice=request.voice if request.task_type in (None, "CustomVoice") else None,
            language=request.language,
            instruct=request.instructions,
            ref_audio=clip,
            ref_text=transcript,
            options=self._options(request, defaults),
        )

    def _options(self, request: Any, defaults: Any) -> dict[str, Any]:
        options = {name: getattr(defaults, name) for name in FIRST_OPTIONS}
        predictor = getattr(self._config, "subtalker_sampling_params", None) or {}
        options |= {f"predictor_{name}": predictor.get(name) for name in REST_OPTIONS}
        if not predictor.get("do_sample", True):
            options["predictor_temperature"] = 0.0
        options |= self.extra_options(request)
        if request.non_streaming_mode is not None:
            options["whole_text"] = request.non_streaming_mode
        return options | {"force_instruct": True}  # vLLM-Omni passes an instruction to any checkpoint

    async def _reference(self, request: Any) -> tuple[Clip | EncodedClip, str | None]:
        """Return the voice to clone and its transcript. They come from the request, an upload or `custom_voice_dir`."""
        server, voice = self.ctx.server, request.voice
        source, vector, transcript = request.ref_audio, request.speaker_embedding, request.ref_text
        if source is None and vector is None and voice in server.uploaded_speakers:
            vector = server._get_uploaded_speaker_embedding(voice)
            source = None if vector else server._get_uploaded_audio_data(voice)
            transcript = transcript or server.uploaded_speakers[voice].get("ref_text")
        elif source is None and vector is None:
            profile = self.capabilities.precomputed_speakers[voice]
            saved = load_file(profile["file_path"])
            arrays = {"speaker": saved["speaker_embedding"].flatten().float().numpy()}
            if profile["mode"] != "icl" or request.x_vector_only_mode:
                return EncodedClip(arrays), None
            return EncodedClip(arrays | {"codes": saved["ref_code"].numpy()}), transcript or profile.get("ref_text")
        if vector:
            return EncodedClip({"speaker": np.array(vector, np.float32)}), None
        return await self.fetch_clip(source), None if request.x_vector_only_mode else transcript

    def usage_details(self, prompt: Any) -> dict[str, Any]:
        return {"task_type": ["Base"], "ref_code_length": [len(prompt.ref_codes)]} if prompt.ref_codes else {}

    def _load_precomputed_speakers(self) -> dict[str, dict[str, Any]]:
        """The manifest has the name of vLLM-Omni's adapter, and not ours."""
        width = self._get_expected_speaker_embedding_dim()
        return load_precomputed_speakers(
            self.ctx.engine_client,
            expected_model_type=Qwen3TTSAdapter.name,
            validate_profile=lambda *found: validate_qwen3_tts_profile(*found, expected_embedding_dim=width),
        )
