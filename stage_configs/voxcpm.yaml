# VoxCPM 0.5B, 1.5 and 2 on 910B and A3, for vLLM-Omni 0.30. The keys are explained in qwen3_tts.yaml.
pipeline: npu_tts_voxcpm
async_chunk: false
dtype: bfloat16

stages:
  - stage_id: 0
    devices: "0"
    worker_cls: npu_tts.serving.worker.Worker
    max_num_seqs: 16
    max_model_len: 4096
    max_num_batched_tokens: 4096
    gpu_memory_utilization: 0.2
    enforce_eager: true
    async_scheduling: false
    enable_prefix_caching: false
    default_sampling_params:
      max_tokens: 4096
