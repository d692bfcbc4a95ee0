"""Llama, Qwen2 and Qwen3 language models, from transformers checkpoints: the backbone of many speech models."""

from npu_tts.models.language.checkpoint import LanguageConfig, open_weights, read_config
from npu_tts.models.language.model import Backbone, Head

__all__ = ["Backbone", "Head", "LanguageConfig", "open_weights", "read_config"]
