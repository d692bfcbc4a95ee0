"""Stage ranges, recording, and reports on what was recorded. Reading a capture needs neither torch nor CANN."""

from npu_tts.profiler.ranges import stage

__all__ = ["stage"]
