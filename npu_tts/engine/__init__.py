"""Slots, batching, streaming and audio files: all that is the same for every model."""

from npu_tts.engine.engine import Engine
from npu_tts.engine.job import Job
from npu_tts.engine.loading import load, open_engine
from npu_tts.engine.synthesizer import Speech, Synthesizer

__all__ = ["Engine", "Job", "Speech", "Synthesizer", "load", "open_engine"]
