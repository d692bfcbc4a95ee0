# Qwen3-TTS 12Hz on 910B and A3, for vLLM-Omni 0.30. `vllm serve MODEL --omni` picks this file by itself.
# To change it, copy it whole and pass --deploy-config: vLLM-Omni does not merge a file with its default.
pipeline: npu_tts_qwen3_tts
async_chunk: false  # a hand-over between stages; this pipeline has one, and streams without it
dtype: bfloat16

stages:
  - stage_id: 0
    devices: "0"
    worker_cls: npu_tts.serving.worker.Worker
    max_num_seqs: 16  # slots
    max_model_len: 4096  # positions in a slot, for prompt and speech; 4096 frames are 327 s
    max_num_batched_tokens: 4096
    # Only vllm-ascend's check for free memory reads this. The memory used follows from the two sizes above.
    gpu_memory_utilization: 0.2
    # Switches off vLLM's graphs, not ours: torch-npu refuses a replay inside a capture.
    enforce_eager: true
    async_scheduling: false
    enable_prefix_caching: false
    default_sampling_params:
      temperature: 0.9
      top_k: 50
      top_p: 1.0
      repetition_penalty: 1.05
      max_tokens: 4096
