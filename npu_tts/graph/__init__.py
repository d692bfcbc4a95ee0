"""Capture and replay, written once for ACL graphs and CUDA graphs. On a CPU the same calls run eagerly."""

from npu_tts.graph.buckets import Buckets
from npu_tts.graph.graphed import Graphed
from npu_tts.graph.pool import GraphPool

__all__ = ["Buckets", "GraphPool", "Graphed"]
