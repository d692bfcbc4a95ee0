# From npu-tts: VoxCPM2 on 910B4, vLLM-Omni 0.30, profile latency.
# Serve: vllm serve openbmb/VoxCPM2 --omni --deploy-config FILE
# This pipeline has one stage, which runs the npu-tts engine.
pipeline: npu_tts_voxcpm
# This key passes chunks between stages. Our pipeline streams without it.
async_chunk: false
# The checkpoint uses it.
dtype: bfloat16
stages:
  - stage_id: 0
    devices: '0'
    # At most this many requests run at once. The engine admits those that stay real time.
    max_num_seqs: 256
    # The stage needs 15.6 GiB: 4.6 for weights, 4.5 for KV cache, 6.5 for graphs and workspace. A device has 32.0
    # of 32 GiB free.
    gpu_memory_utilization: 0.49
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
