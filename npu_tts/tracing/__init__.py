"""What a running model tells the tools: named ranges and notes for a profiler, and the facts of its setup."""

from npu_tts.tracing.ranges import stage

__all__ = ["stage"]
