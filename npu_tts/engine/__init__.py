"""Slots, batching, streaming and audio files: all that is the same for every model."""

from npu_tts.engine.engine import Engine, Job
from npu_tts.engine.synthesizer import Speech, Synthesizer, load

__all__ = ["Engine", "Job", "Speech", "Synthesizer", "load"]
