"""Operators: each is a PyTorch reference, its fast forms and their contracts. `kernels/README.md` lists them."""

from npu_tts.ops.add_rms_norm import ADD_RMS_NORM
from npu_tts.ops.attention import ATTENTION, CacheView
from npu_tts.ops.kv_write import KV_WRITE
from npu_tts.ops.rms_norm import RMS_NORM
from npu_tts.ops.rope import ROPE
from npu_tts.ops.sampling import MAX_TOP_K, SAMPLING
from npu_tts.ops.snake import SNAKE
from npu_tts.ops.swiglu import SWIGLU
from npu_tts.ops.target import Choice, Target

__all__ = [
    "ADD_RMS_NORM",
    "ATTENTION",
    "KV_WRITE",
    "MAX_TOP_K",
    "RMS_NORM",
    "ROPE",
    "SAMPLING",
    "SNAKE",
    "SWIGLU",
    "CacheView",
    "Choice",
    "Target",
]
