"""Runs in the API server. It turns a speech request into a prompt for the engine, or refuses it with a 400."""

import asyncio
import copy
import os
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from vllm_omni.entrypoints.openai.tts_adapters import ARTTSAdapter, PreparedRequest

from npu_tts.config.ports import Port
from npu_tts.engine.dictionary import open_dictionary
from npu_tts.engine.normalization import normalizer
from npu_tts.engine.parts import PromptSequence, plan
from npu_tts.engine.synthesizer import accepts
from npu_tts.errors import InputError
from npu_tts.models import Clip, Request
from npu_tts.models.families import family_in, frontend_of
from npu_tts.models.languages import language_name
from npu_tts.serving import delivery, fields, finish, protocol, streams, wire
from npu_tts.serving.api import DICTIONARY_VARIABLE
from npu_tts.serving.stub import checkpoint_of

_CLIP_THREADS = ThreadPoolExecutor(32, "npu-tts-clips")


class EngineAdapter(ARTTSAdapter):
    """A subclass says how the API's fields map to a `Request`."""

    port: ClassVar[Port]
    name: ClassVar[str]  # also the name of its pipeline and its stage
    detect_priority = 0  # try this adapter before an upstream one for the same architecture
    native_speed_control = True  # `delivery` applies it, in streams too
    other_names: ClassVar[Mapping[str, str]] = {}  # maps the reference implementation's option names to ours

    def __init__(self, ctx: Any) -> None:
        super().__init__(ctx)
        self._config = ctx.engine_client.model_config
        self._family = family_in(self.port)
        at_start = {name: getattr(self._config.hf_config, name, None) for name in self._family.decoder_options}
        self._frontend = frontend_of(checkpoint_of(self._config), at_start)
        self.dictionary = open_dictionary(os.environ.get(DICTIONARY_VARIABLE) or None)
        if getattr(self._frontend, "normalizes", False):
            with suppress(InputError):  # each request that needs the missing extra is told so
                normalizer("zh")  # it takes a second to load
        ctx.server._count_usage_text_tokens = self._frontend.count_tokens  # upstream's would run checkpoint code
        finish.report_on(ctx.server)
        for upload in ("upload_voice", "upload_voice_embedding"):
            self._guard(upload)
        self._check_bodies()

    @property
    def request_options(self) -> Collection[str]:
        return self._family.request_options

    async def translate(self, request: Any, defaults: Any) -> Request:
        """`defaults` are the stage's sampling parameters."""
        raise NotImplementedError

    def validate(self, request: Any) -> str | None:
        """Upstream's adapters know a language only by its name."""
        request.language = request.language and language_name(request.language)
        return super().validate(request)

    async def build(self, request: Any, sampling_params_list: list[Any], has_inline_ref_audio: bool) -> PreparedRequest:
        fields.refuse(request, self.port.title)
        defaults = sampling_params_list[0]
        seed = defaults.seed if request.seed is None else request.seed
        translated = replace(await self.translate(request, defaults), seed=seed, **protocol.settings_of(request))
        # Encoding a new clip takes a while. Clips have threads of their own, so that they delay no other request.
        threads = None if translated.ref_audio is None else _CLIP_THREADS
        work = partial(self._plan, request, translated)
        sequence = await asyncio.get_running_loop().run_in_executor(threads, work)
        sequence = replace(sequence, cap=request.max_new_tokens)
        streams.note_stretch(sequence.output.stretch)
        first_chunk = (request.initial_codec_chunk_frames or 1) if request.is_streaming() else None
        parameters = self.usage_details(sequence.prompts[0]) | {finish.KEY: "stop"}
        parameters[delivery.KEY] = delivery.Delivery(sequence)
        return PreparedRequest(wire.pack(sequence, first_chunk), parameters, self.name)

    def _plan(self, request: Any, translated: Request) -> PromptSequence:
        """A piece of a WebSocket's text comes with its utterance, and with that session's dictionary."""
        dictionary = getattr(request, "_dictionary", None) or self.dictionary | open_dictionary(translated.dictionary)
        planner = utterance.plan if (utterance := getattr(request, "_utterance", None)) else plan
        return planner(self._frontend, replace(translated, dictionary=dictionary), self._config.max_model_len)

    def validate_generation(self, tts_params: Any, *, stage0_finish_reason: str | None, output_tokens: int) -> None:
        """Record how the request ended. There is nothing to validate, because the engine reports its own failures."""
        tts_params[finish.KEY] = "length" if stage0_finish_reason == "length" else "stop"

    async def fetch_clip(self, source: object) -> Clip:
        """Fetch a clip through upstream's cache and limits, and through the checks in `media` and `addresses`."""
        if not isinstance(source, str):
            raise InputError(
                "This model clones from one clip: give ref_audio as one string, or upload the voice again."
            )
        server = self.ctx.server  # 0.28 has only the loader that gives a list
        samples, rate, _ = await getattr(server, "_resolve_ref_audio_array", server._resolve_ref_audio)(source)
        return Clip(np.asarray(samples, np.float32), rate)

    def take_uploaded_voice(self, request: Any) -> bool:
        """If the request names an uploaded voice, put that clip and its transcript into the request."""
        uploaded = request.voice in self.ctx.server.uploaded_speakers and not self._owns(request.voice)
        if uploaded and (refusal := self.ctx.server._apply_uploaded_speaker(request)):
            raise InputError(refusal)
        return uploaded

    def _owns(self, voice: str) -> bool:
        """Whether this is one of the model's own voices. A checkpoint may accept unlisted names, such as numbers."""
        if owns := getattr(self._frontend, "owns_voice", None):
            return bool(owns(voice))
        return bool(voice.strip()) and accepts(self._frontend, Request("Hi.", voice=voice))

    def _guard(self, upload: str) -> None:
        """Refuse an upload with the name of one of the model's own voices. It would replace that voice for everyone."""
        server = self.ctx.server
        stock = getattr(type(server), upload)

        async def guarded(sample: Any, consent: str, name: str, **more: Any) -> Any:
            if self._owns(name):
                raise InputError(f"{name!r} is one of this model's own voices. Upload yours under another name.")
            return await stock(server, sample, consent, name, **more)

        setattr(server, upload, guarded)

    def _check_bodies(self) -> None:
        """Check the raw body for misspelt fields. Pydantic drops them before `build` sees the request."""
        server = self.ctx.server
        stock = type(server).create_speech

        async def create_speech(request: Any, raw_request: Any = None) -> Any:
            try:
                body = await raw_request.json() if raw_request else {}
                fields.check_body(body, type(request).model_fields, [*self.request_options, *self.other_names])
            except InputError as error:
                return server.create_error_response(error)
            return await stock(server, request, raw_request)

        server.create_speech = create_speech

    def extra_options(self, request: Any) -> dict[str, Any]:
        return fields.options(request, self.port.title, self.request_options, self.other_names)

    def transcript(self, request: Any) -> str | None:
        """Return the clip's transcript. Call it after `take_uploaded_voice`."""
        fields.refuse(request, self.port.title, "speaker_embedding", "non_streaming_mode")
        needs = {"Base": "ref_audio", "VoiceDesign": "instructions"}.get(request.task_type)
        if needs and not getattr(request, needs):
            raise InputError(f"The task_type {request.task_type} needs {needs}.")
        if request.x_vector_only_mode and request.ref_audio is None:
            raise InputError("x_vector_only_mode needs ref_audio, or a voice that was uploaded.")
        return None if request.x_vector_only_mode else request.ref_text

    def usage_details(self, prompt: Any) -> dict[str, Any]:
        """What upstream reads to count a request's input tokens."""
        return {}

    def apply_sampling_overrides(self, sampling_params_list: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        """The engine does the sampling and ends each request, so vLLM's own limits must not."""
        params = copy.copy(self.ctx.engine_client.default_sampling_params_list[0])
        params.output_kind = sampling_params_list[0].output_kind
        params.max_tokens, params.min_tokens = self._config.max_model_len, 0
        return [params]


class DefaultAdapter(EngineAdapter):
    """Serves a port that names no adapter. Each API field goes to the `Request` field with the same meaning."""

    async def translate(self, request: Any, defaults: Any) -> Request:
        voice = request.voice  # its case may matter to the model
        request.voice = voice and voice.lower()  # upstream stores the names of uploads in lower case
        uploaded = self.take_uploaded_voice(request)
        options = {name: getattr(defaults, name) for name in self.port.sampling} | self.extra_options(request)
        transcript = self.transcript(request)
        return Request(
            request.input,
            voice=None if uploaded else voice,
            language=request.language,
            instruct=request.instructions,
            ref_audio=None if request.ref_audio is None else await self.fetch_clip(request.ref_audio),
            ref_text=transcript,
            options=options,
        )

    def _load_supported_speakers(self) -> list[str]:
        """Upstream would look for them in the config of one of its own models."""
        return list(getattr(self._frontend, "voices", ()))

    def _load_codec_frame_rate(self) -> float:
        return self.port.releases[0].frame_rate
