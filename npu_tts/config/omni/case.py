"""TEMPORARY: supervisor/fallback.py still imports from here."""

from npu_tts.config.omni.effective import PARALLEL_SIZES, devices_of

__all__ = ["PARALLEL_SIZES", "devices_of"]
