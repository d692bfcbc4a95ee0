"""Operators. Each has a PyTorch reference and fast implementations. `kernels/README.md` lists them."""

from npu_tts.ops.add_layer_norm import ADD_LAYER_NORM, PRE_LAYER_NORM
from npu_tts.ops.add_rms_norm import ADD_RMS_NORM
from npu_tts.ops.attention import ATTENTION, PAGE, CacheView
from npu_tts.ops.conv import CONV, DEPTHWISE_CONV
from npu_tts.ops.conv_input import CONV_INPUT, Pointwise
from npu_tts.ops.embedding_sum import EMBEDDING_SUM
from npu_tts.ops.flow_step import FLOW_STEP
from npu_tts.ops.gated_tanh import GATED_TANH
from npu_tts.ops.int8_linear import INT8_LINEAR
from npu_tts.ops.kv_write import KV_WRITE
from npu_tts.ops.next_token import NEXT_TOKEN, Guards, Settings
from npu_tts.ops.norm_swiglu import NORM_SWIGLU
from npu_tts.ops.repetition_aware import REPETITION_AWARE
from npu_tts.ops.rms_norm import RMS_NORM
from npu_tts.ops.rope import ROPE
from npu_tts.ops.sampling import MAX_TOP_K, SAMPLING
from npu_tts.ops.short_attention import SHORT_ATTENTION
from npu_tts.ops.snake import SNAKE
from npu_tts.ops.split_qkv import SPLIT_QKV, Heads
from npu_tts.ops.stft import ISTFT, STFT
from npu_tts.ops.store_rows import STORE_ROWS
from npu_tts.ops.swiglu import SWIGLU
from npu_tts.ops.target import Choice, Target
from npu_tts.ops.unfold import UNFOLD, Taps

__all__ = [
    "ADD_LAYER_NORM",
    "ADD_RMS_NORM",
    "ATTENTION",
    "CONV",
    "CONV_INPUT",
    "DEPTHWISE_CONV",
    "EMBEDDING_SUM",
    "FLOW_STEP",
    "GATED_TANH",
    "INT8_LINEAR",
    "ISTFT",
    "KV_WRITE",
    "MAX_TOP_K",
    "NEXT_TOKEN",
    "NORM_SWIGLU",
    "PAGE",
    "PRE_LAYER_NORM",
    "REPETITION_AWARE",
    "RMS_NORM",
    "ROPE",
    "SAMPLING",
    "SHORT_ATTENTION",
    "SNAKE",
    "SPLIT_QKV",
    "STFT",
    "STORE_ROWS",
    "SWIGLU",
    "UNFOLD",
    "CacheView",
    "Choice",
    "Guards",
    "Heads",
    "Pointwise",
    "Settings",
    "Taps",
    "Target",
]
