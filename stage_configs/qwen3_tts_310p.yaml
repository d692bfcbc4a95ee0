# From npu-tts: Qwen3-TTS-12Hz-1.7B-Base on 310P, vLLM-Omni 0.30, profile latency.
# Serve: vllm serve Qwen/Qwen3-TTS-12Hz-1.7B-Base --omni --deploy-config FILE
# One stage, on the npu-tts engine.
pipeline: npu_tts_qwen3_tts
# A hand-over between stages. This pipeline streams without it.
async_chunk: false
# One that 310P chips run.
dtype: float16
stages:
  - stage_id: 0
    devices: '0'
    # This chip holds few graphs, or none.
    max_num_seqs: 4
    # 8.2 GiB: 4.2 for weights, 1.8 for KV cache, 2.2 for graphs and workspace. A device has 21.0 of 21 GiB free.
    gpu_memory_utilization: 0.39
    # Positions for prompt and speech: up to 328 s.
    max_model_len: 4096
    max_num_batched_tokens: 4096
    # Runs the engine, several frames for each step of the scheduler.
    worker_cls: npu_tts.serving.worker.Worker
    # Switches off vLLM's graphs, not ours: torch-npu refuses a replay in a capture.
    enforce_eager: true
    # The engine overlaps host and device by itself.
    async_scheduling: false
    # The engine keeps its own KV cache.
    enable_prefix_caching: false
    hf_overrides:
      # Frames in a step. A stream's chunks double from 1 to this, leaving no gap.
      chunk_frames: 8
    # The makers' defaults, with no fixed seed.
    default_sampling_params:
      temperature: 0.9
      top_k: 50
      top_p: 1.0
      repetition_penalty: 1.05
