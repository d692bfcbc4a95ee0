"""The sizes of Qwen2-0.5B, on which several models are built, and of its smaller stand-ins in random checkpoints."""

from typing import Any


def text_tokens(size: str) -> int:
    return 151_643 if size == "real" else 256


def qwen2_config(size: str, vocabulary: int) -> dict[str, Any]:
    real = size == "real"
    return {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "hidden_size": 896 if real else 128,
        "intermediate_size": 4864 if real else 256,
        "num_hidden_layers": 2 if size == "tiny" else 24,
        "num_attention_heads": 14 if real else 2,
        "num_key_value_heads": 2 if real else 1,
        "vocab_size": vocabulary,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }
