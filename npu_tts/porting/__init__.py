"""Speeding up a model that npu-tts does not know."""
