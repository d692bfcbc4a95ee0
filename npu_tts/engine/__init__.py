"""Slots, batching, streaming and audio files: all that is the same for every model."""

from npu_tts.engine.engine import Engine
from npu_tts.engine.job import Job
from npu_tts.engine.language import Completion, LanguageModel, load_language_model
from npu_tts.engine.loading import load
from npu_tts.engine.stream import Stream
from npu_tts.engine.subtitles import Segment
from npu_tts.engine.synthesizer import Speech, Synthesizer

__all__ = [
    "Completion",
    "Engine",
    "Job",
    "LanguageModel",
    "Segment",
    "Speech",
    "Stream",
    "Synthesizer",
    "load",
    "load_language_model",
]
