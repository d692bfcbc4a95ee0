# From npu-tts: VoxCPM2 on 310P, vLLM-Omni 0.30, profile latency.
# Serve: vllm serve openbmb/VoxCPM2 --omni --deploy-config FILE
# This pipeline has one stage, which runs the npu-tts engine.
pipeline: npu_tts_voxcpm
# This key passes chunks between stages. Our pipeline streams without it.
async_chunk: false
# 310P chips run it.
dtype: float16
stages:
  - stage_id: 0
    devices: '0'
    # This chip is too slow for more.
    max_num_seqs: 64
    # The stage needs 12.2 GiB: 4.6 for weights, 2.2 for KV cache, 5.4 for graphs and workspace. A device has 21.0
    # of 21 GiB free.
    gpu_memory_utilization: 0.59
    # The prompt and the speech share these positions: 655 s at most.
    max_model_len: 4096
    max_num_batched_tokens: 4096
    # This worker runs the engine for several frames in each step of the scheduler.
    worker_cls: npu_tts.serving.worker.Worker
    # This switches off only vLLM's graphs, because ours cannot replay inside them.
    enforce_eager: true
    # The engine overlaps host and device by itself.
    async_scheduling: false
    # The engine keeps its own KV cache.
    enable_prefix_caching: false
    hf_overrides:
      # A step makes at most this many frames. A stream begins with fewer.
      chunk_frames: 8
