"""The keys that each vLLM-Omni release reads, taken from its config/stage_config.py and entrypoints/utils.py."""

from collections.abc import Callable
from typing import Any

from npu_tts.platform.releases import KNOWN, before, since

LEGACY = before(27)  # `stage_args`, by --stage-configs-path
DEPLOY = since(20)  # `stages`, by --deploy-config
REPLICAS = since(20)

# At the top level, these go to every stage.
PIPELINE_WIDE = {
    **dict.fromkeys(("trust_remote_code", "distributed_executor_backend", "dtype", "quantization"), DEPLOY),
    **dict.fromkeys(("enable_prefix_caching", "enable_chunked_prefill"), DEPLOY),
    **dict.fromkeys(("data_parallel_size", "pipeline_parallel_size"), DEPLOY),
    **dict.fromkeys(("active_stream_window", "custom_voice_dir"), since(22)),
}
TOP_LEVEL = {
    **PIPELINE_WIDE,
    **dict.fromkeys(("async_chunk", "base_config", "connectors", "edges", "pipeline", "platforms", "stages"), DEPLOY),
    **dict.fromkeys(("session_mode", "duplex_session"), since(26)),
    "model_runner": since(30),
    **dict.fromkeys(("cuda_mps", "speech_cache", "weight_transfer_config"), since(32)),
}
LEGACY_TOP_LEVEL = dict.fromkeys(("async_chunk", "modes", "runtime", "stage_args"), LEGACY)
PLATFORM_BLOCK = {"stages": DEPLOY, "model_runner": since(30), "cuda_mps": since(32)}
OTHER_PLATFORMS = "cuda", "rocm", "xpu", "musa", "cpu"

# An overlay merges these mappings of a stage. It replaces any other, `compilation_config` included.
MERGED = "default_sampling_params", "subtalker_sampling_params", "engine_extras", "engine_args"
PLACEMENT = "devices", "num_replicas", "env"  # a stage may have these under `runtime`
WIRING = "output_connectors", "input_connectors", "default_sampling_params", "default_pooling_params"
LEGACY_TOPOLOGY = (
    *("stage_id", "stage_type", "is_comprehension", "engine_input_source", "input_sources", "final_output"),
    *("final_output_type", "custom_process_input_func", "prompt_expand_func", "cfg_kv_collect_func", "tts_args"),
)

# The keys that 0.30 takes for a language model or vocoder stage. It refuses any other key. A test checks this list.
STAGE_KEYS = frozenset(
    """
    active_stream_window additional_config all2all_backend allowed_local_media_path allowed_media_domains
    async_scheduling attention_backend attention_config block_size code_revision codec_frame_rate_hz
    compilation_config config_format cp_kv_cache_interleave_size cpu_distributed_timeout_seconds custom_voice_dir
    data_parallel_address data_parallel_backend data_parallel_external_lb data_parallel_hybrid_lb data_parallel_rank
    data_parallel_rpc_port data_parallel_size data_parallel_size_local dbo_decode_token_threshold
    dbo_prefill_token_threshold dcp_comm_backend dcp_kv_cache_interleave_size dcp_q_replicate
    decode_context_parallel_size devices disable_autocast disable_chunked_mm_input disable_custom_all_reduce
    disable_hybrid_kv_cache_manager disable_nccl_for_dp_synchronization distributed_executor_backend
    distributed_timeout_seconds download_dir dp_sync_interval dtype elastic_ep_max_dp_size
    enable_batch_sharded_sampling enable_broadcast_weight_load enable_chunked_prefill enable_dbo enable_elastic_ep
    enable_ep_weight_filter enable_eplb enable_expert_parallel enable_fault_tolerance enable_flashinfer_autotune
    enable_mamba_fine_grained_prefix_cache enable_multithread_weight_load enable_prefix_caching enable_prompt_embeds
    enable_sleep_mode enforce_eager env eplb_config expert_placement_strategy fault_tolerance_config final_output
    generation_config gpu_memory_utilization has_sampling_extra_args hf_config_path hf_overrides hf_token
    ignore_patterns interleave_mm_strings kv_cache_dtype kv_cache_dtype_skip_layers kv_cache_memory_bytes
    kv_offloading_backend kv_offloading_size kv_sharing_fast_prefill kv_transfer_config limit_mm_per_prompt
    load_format log_level log_stats logits_processors logprobs_mode long_prefill_token_threshold mamba_block_size
    mamba_cache_dtype mamba_cache_mode mamba_ssm_cache_dtype master_addr master_port max_cudagraph_capture_size
    max_logprobs max_model_len max_num_batched_tokens max_num_queued_reqs max_num_queued_tokens
    max_num_scheduled_tokens max_num_seqs max_parallel_loading_workers media_io_kwargs mm_processor_cache_gb
    mm_processor_cache_type mm_processor_kwargs model model_arch model_loader_extra_config model_subdir moe_backend
    nnodes node_rank num_gpu_blocks_override num_gpus num_replicas num_weight_load_threads numa_bind numa_bind_cpus
    numa_bind_nodes omni_kv_config override_generation_config parallel_config pipeline_parallel_size
    pooling_output_decoder prefill_context_parallel_size prefill_schedule_interval prefix_cache_retention_interval
    prefix_caching_hash_algo prefix_match_unit profiler_config pt_load_map_location quantization quantization_config
    ray_workers_use_nsight replayssm_buffer_len revision runner safetensors_load_strategy
    safetensors_prefetch_block_size safetensors_prefetch_num_threads scheduler_reserve_full_isl scheduling_policy seed
    served_model_name silence_ban_frames skip_mm_profiling skip_tokenizer_init stream_interval
    subtalker_sampling_params supports_native_mrv2_data_plane task_type tensor_parallel_size tokenizer tokenizer_mode
    tokenizer_revision tokenizer_subdir trust_remote_code ubatch_size use_replayssm use_tqdm_on_load
    use_v2_model_runner watermark worker_cls worker_extension_cls
    """.split()  # noqa: SIM905
)
# The stage settings and engine flags that take effect on our pipeline, in our runner or in vLLM's code around it.
# Any other setting is refused, so a setting that a later release adds is never silently ignored.
READ_BY_OURS = frozenset(
    """
    additional_config aggregate_engine_logging allowed_local_media_path allowed_media_domains async_chunk
    async_scheduling code_revision data_parallel_size devices distributed_executor_backend dtype
    enable_chunked_prefill enable_logging_iteration_details enable_prefix_caching enforce_eager env
    fail_on_environ_validation gpu_memory_utilization hf_overrides log_level log_stats max_model_len
    max_num_batched_tokens max_num_queued_reqs max_num_queued_tokens max_num_scheduled_tokens max_num_seqs
    media_io_kwargs num_replicas numa_bind numa_bind_cpus numa_bind_nodes otlp_traces_endpoint
    pipeline_parallel_size profiler_config quantization renderer_num_workers revision scheduling_policy
    served_model_name show_hidden_metrics_for_version shutdown_timeout tensor_parallel_size trust_remote_code
    worker_cls worker_extension_cls
    """.split()  # noqa: SIM905
)
# These say where a checkpoint comes from, so they are the same for all stages.
SOURCE_KEYS = "trust_remote_code", "revision", "code_revision", "tokenizer_revision", "download_dir", "hf_token"
SAMPLING_KEYS = "max_tokens", "min_tokens", "temperature", "top_k", "top_p", "repetition_penalty"

# Qwen3-TTS reads these under a connector's `extra`.
CHUNK_KEYS = {
    "codec_chunk_frames": KNOWN,
    "initial_codec_chunk_frames": since(22),
    "codec_chunk_ramp": since(26),
    "codec_chunk_adaptive": since(28),
}


def _whole(least: int) -> tuple[str, Callable[[Any], bool]]:
    return f"a whole number from {least} up", lambda value: type(value) is int and least <= value < 2**63


def _of(kind: type | tuple[type, ...], name: str) -> tuple[str, Callable[[Any], bool]]:
    return name, lambda value: isinstance(value, kind)


_SWITCHES = "enforce_eager", "async_scheduling", "enable_prefix_caching", "async_chunk", "trust_remote_code"
_COUNTS = "max_num_seqs", "max_num_batched_tokens", "max_batch_size", "max_tokens", "codec_chunk_frames"
_SIZES = "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size", "kv_cache_memory_bytes"
_MAPPINGS = "env", "hf_overrides", "additional_config", "subtalker_sampling_params", *WIRING

# For each key: a description of its valid values, and a test for them.
TYPES = {
    **dict.fromkeys(_SWITCHES, _of(bool, "true or false, without quotes")),
    **dict.fromkeys((*_COUNTS, *_SIZES), _whole(1)),
    **dict.fromkeys(("num_replicas", "initial_codec_chunk_frames", "codec_left_context_frames"), _whole(0)),
    **dict.fromkeys(("dtype", "quantization", "kv_cache_dtype", "pipeline", "model_arch"), _of(str, "a name")),
    **dict.fromkeys(_MAPPINGS, _of(dict, "keys and values")),
    "compilation_config": _of((dict, int), "keys and values"),
    "devices": _of((str, int), 'a list in quotes, such as "0,1"'),
    "max_model_len": ("a whole number from 1 up, or -1", lambda value: _whole(-1)[1](value) and value != 0),
    "model_runner": ("v1 or v2", lambda value: value in ("v1", "v2")),
    "gpu_memory_utilization": ("a share above 0 and up to 1", lambda v: type(v) in (int, float) and 0 < v <= 1),
}
