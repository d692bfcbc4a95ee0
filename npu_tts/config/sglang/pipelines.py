"""sglang-omni's pipeline classes: their stages, what those default to, and the keys that their factories take."""

from dataclasses import dataclass, field, replace
from typing import Any

from npu_tts.config.sglang import models, schema
from npu_tts.config.sglang.models import Model
from npu_tts.config.sglang.schema import AMOUNT, COUNT, COUNTS, FLAG, TEXT, Group, required


@dataclass(frozen=True)
class Stage:
    takes: str  # the parameters of its factory, beside `model_path`
    defaults: dict[str, Any]
    typed: Group = field(default_factory=dict)  # factory keys that this stage's own type declares


@dataclass(frozen=True)
class Pipeline:
    model: Model
    stages: dict[str, Stage]  # in the order that they load
    defaults: dict[str, Any] = field(default_factory=dict)  # at the top level
    own_keys: Group = field(default_factory=dict)  # at the top level
    together: tuple[str, ...] = ()  # stages that must share a process

    @property
    def schema(self) -> Group:
        stages = {
            name: schema.STAGE
            | {"factory": schema.FACTORY | stage.typed}
            | ({"engine": schema.ENGINE} if name == self.model.engine else {})
            for name, stage in self.stages.items()
        }
        return schema.TOP | self.own_keys | {"stages": stages}

    def takes(self, stage: str) -> list[str]:
        engine = ["server_args_overrides"] if stage == self.model.engine else []
        return ["model_path", *self.stages[stage].takes.split(), *engine]

    def variant(self, **changes: dict[str, Any]) -> "Pipeline":
        stages = {name: replace(s, defaults=s.defaults | changes.get(name, {})) for name, s in self.stages.items()}
        return replace(self, stages=stages)


def _stage(
    takes: str, gpu: int | None = 0, process: str = "pipeline", share: float | None = None, **factory: Any
) -> Stage:
    return Stage(
        takes, {"process": process, "gpu": gpu, "tp_size": 1, "gpu_memory_fraction": share, "factory": factory}
    )


_COALESCE = "prefill_coalesce_requests prefill_coalesce_wait_ms"
_ASYNC = "enable_async_decode async_decode_min_batch_size"
_BATCH = "max_batch_size max_batch_wait_ms"
_STRIDES = "stream_stride stream_followup_stride"

_QWEN3 = Pipeline(
    models.QWEN3,
    {
        "preprocessing": _stage(
            "device dtype attn_implementation max_concurrency stream_codec_output load_frontend", gpu=None
        ),
        "vocoder": _stage(
            f"""device dtype attn_implementation {_BATCH} {_STRIDES} stream_initial_followup_stride initial_chunk_frames
            stream_chunk_ramp stream_left_context_frames initial_max_batch_size initial_batch_wait_ms initial_cuda_graph
            followup_max_batch_size followup_batch_wait_ms followup_worker_count followup_cuda_graph async_decode
            enable_deterministic_inference fused_snake_activation enable_stateful_codec_decoder codec_state_slots
            incremental_codec_cuda_graph incremental_codec_compile incremental_codec_cuda_graph_cold_frames
            incremental_codec_cuda_graph_window_frames incremental_codec_cuda_graph_min_free_gb
            suppress_bootstrap_silence suppress_bootstrap_max_streams running_stream_count""",
            dtype="bfloat16",
        ),
        "tts_engine": _stage(
            f"""device dtype attn_implementation {_COALESCE} reference_encoder_cuda_graph_bucket_frames
            leading_silence_mask_frames""",
            dtype="bfloat16",
        ),
    },
    own_keys={"enable_deterministic_inference": required(FLAG)},
)
_DOTS = Pipeline(
    models.DOTS,
    {
        "preprocessing": _stage("max_generate_length num_steps max_concurrency", gpu=None),
        "reference_encode": _stage(f"device max_concurrency {_BATCH}"),
        "latent_engine": _stage("device precision optimize max_generate_length num_steps"),
        "vocoder": replace(
            _stage(f"device optimize enable_streaming_audio_vae_cuda_graph vocoder_merge_steps {_BATCH} stream_slots"),
            typed={"stream_slots": COUNT},
        ),
    },
)

_CLIP_CACHE = {"ref_audio_cache": FLAG, "ref_audio_cache_max_items": COUNT, "ref_audio_cache_max_bytes": COUNT}
_MOSS_CODEC = "device compute_dtype attention_backend codec_model_path"
_MOSS_ENCODER = f"{_MOSS_CODEC} max_concurrency encode_batch_size encode_batch_wait_ms {' '.join(_CLIP_CACHE)}"
_MOSS_VOCODER = f"""{_MOSS_CODEC} dtype {_BATCH} stream_slots stream_chunk_frames initial_chunk_frames
    coalesce_floor_frames vocoder_cuda_graph"""
_MOSS = Pipeline(
    models.MOSS,
    {
        "preprocessing": replace(
            _stage(
                _MOSS_ENCODER,
                share=0.10,
                compute_dtype="bfloat16",
                ref_audio_cache=True,
                ref_audio_cache_max_items=8192,
                ref_audio_cache_max_bytes=64 << 20,
            ),
            typed={"compute_dtype": TEXT, **_CLIP_CACHE},
        ),
        "tts_engine": _stage("device dtype", share=0.72, dtype="bfloat16"),
        "vocoder": replace(
            _stage(_MOSS_VOCODER, process="vocoder", share=0.18, dtype="float32", compute_dtype="bfloat16"),
            typed={"compute_dtype": TEXT},
        ),
    },
    together=("preprocessing", "tts_engine"),
)
_LOCAL_CODEC: dict[str, Any] = {"compute_dtype": "bfloat16", "attention_backend": "auto"}
_MOSS_LOCAL = Pipeline(
    models.MOSS_LOCAL,
    {
        "preprocessing": _stage(_MOSS_ENCODER, 0, "preprocessing", 0.15, max_concurrency=16, **_LOCAL_CODEC),
        "tts_engine": _stage(f"device dtype {_ASYNC} {_COALESCE} codec_mem_reserve", share=0.67, dtype="bfloat16"),
        "vocoder": _stage(
            f"{_MOSS_VOCODER} vocoder_cuda_graph_frames vocoder_cuda_graph_min_free_gb",
            process="vocoder",
            share=0.18,
            dtype="float32",
            **_LOCAL_CODEC,
        ),
    },
    defaults={"mps": "auto"},
    own_keys={
        "vocoder_cuda_graph": FLAG,
        "vocoder_cuda_graph_frames": COUNTS,
        "vocoder_cuda_graph_min_free_gb": required(AMOUNT),
        **{key: required(kind) for key, kind in _CLIP_CACHE.items()},
    },
)
_S2_PRO = Pipeline(
    models.S2_PRO,
    {
        "preprocessing": _stage("device max_concurrency", process="preprocessing"),
        "tts_engine": _stage("device max_new_tokens top_k ras_window", max_new_tokens=2048),
        "vocoder": _stage(f"device {_BATCH} {_STRIDES} stream_overlap_tokens stream_crossfade_samples"),
    },
    defaults={"placement": {"require_memory_fraction_for_colocation": False}},
).variant(preprocessing={"total_reserve_bytes": 6 * models.GIB})
_VOXTRAL = Pipeline(
    models.VOXTRAL,
    {
        "preprocessing": _stage("", gpu=None),
        "tts_generation": _stage("device max_new_tokens", max_new_tokens=4096),
        "vocoder": _stage("device"),
    },
    together=("preprocessing", "tts_generation"),
)
_ZONOS2 = Pipeline(
    models.ZONOS2,
    {
        "preprocessing": _stage("device max_concurrency tts_norm tts_norm_cache_dir"),
        "speaker_encode": _stage("device speaker_cache_max_items max_concurrency spk_compile"),
        "tts_engine": _stage(
            """device dtype mem_fraction_static fp8 frame_graph compile_sampler async_decode stream_emit_chunk_frames
            stream_emit_first_chunk_frames max_running_requests cuda_graph_max_bs""",
            dtype="bfloat16",
        ),
        "vocoder": _stage("device dac_batch vocoder_warmup"),
    },
)
_HIGGS = Pipeline(
    models.HIGGS,
    {
        "preprocessing": _stage("num_codebooks codebook_size max_concurrency", None, "tts_frontend", max_concurrency=2),
        "audio_encoder": _stage("device dtype num_codebooks", process="tts_frontend", share=0.03),
        "tts_engine": _stage(
            f"""device max_new_tokens max_running_requests cuda_graph_max_bs {_ASYNC} {_STRIDES} initial_chunk_frames
            {_COALESCE}""",
            share=0.85,
            max_new_tokens=2048,
            enable_async_decode=True,
        ),
        "vocoder": _stage(
            f"""device dtype vocoder_decode_batch_size max_batch_wait_ms {_STRIDES} initial_chunk_frames
            stream_overlap_tokens stream_holdback_tokens compile_decode decode_cuda_graph_frame_counts""",
            share=0.10,
        ),
    },
)

_NO_SHARE = {"gpu_memory_fraction": None}
_AUXILIARY = {"gpu": 1, "process": "auxiliary"}
# A model's first class is its default.
PIPELINES = {
    "Qwen3TTSPipelineConfig": _QWEN3,
    "DotsTTSPipelineConfig": _DOTS,
    "MossTTSPipelineConfig": _MOSS,
    "MossTTSSingleProcessPipelineConfig": _MOSS.variant(
        preprocessing=_NO_SHARE, tts_engine=_NO_SHARE, vocoder={"process": "pipeline", **_NO_SHARE}
    ),
    "MossTTSLocalPipelineConfig": _MOSS_LOCAL,
    "MossTTSLocalColocatedPipelineConfig": _MOSS_LOCAL,
    "MossTTSLocalSplitPipelineConfig": _MOSS_LOCAL.variant(
        tts_engine={"gpu_memory_fraction": 0.85, "engine": {"mem_fraction_static": 0.85}},
        vocoder={"gpu": 1, **_NO_SHARE},
    ),
    "S2ProPipelineConfig": _S2_PRO,
    "VoxtralTTSPipelineConfig": _VOXTRAL,
    "Zonos2PipelineConfig": _ZONOS2,
    "Zonos2MultiGPUPipelineConfig": _ZONOS2.variant(speaker_encode=_AUXILIARY, vocoder=_AUXILIARY),
    "HiggsTtsPipelineConfig": _HIGGS,
}
# How the names of sglang-omni's other classes begin.
OTHER_CLASSES = (
    *("Arkasr", "AuK", "Audar", "Cosmos3", "Drama3", "Fun", "LLaDA2", "Ming", "Mini", "MossTranscribe", "Nemotron"),
    *("PersonaPlex", "Qwen3ASR", "Qwen3Omni", "StreamingCascade", "Whisper"),
)


def default_class(model: Model) -> str:
    return next(name for name, pipeline in PIPELINES.items() if pipeline.model is model)
