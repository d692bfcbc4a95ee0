"""Fast, dependable text-to-speech on Huawei Ascend NPUs.

Importing this package changes nothing and loads no torch: the names below are imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from npu_tts.errors import InputError, NpuTtsError, SynthesisError
from npu_tts.tracing import stage

if TYPE_CHECKING:
    from npu_tts.engine import (
        Completion,
        LanguageModel,
        Segment,
        Speech,
        Stream,
        Synthesizer,
        load,
        load_language_model,
    )
    from npu_tts.graph import Graphed, GraphPool
    from npu_tts.models import EncodedClip, Request
    from npu_tts.platform.host import hide_unusable_torch_npu
    from npu_tts.porting import optimize

__version__ = "0.1.0"
__all__ = [
    "Completion",
    "EncodedClip",
    "GraphPool",
    "Graphed",
    "InputError",
    "LanguageModel",
    "NpuTtsError",
    "Request",
    "Segment",
    "Speech",
    "Stream",
    "SynthesisError",
    "Synthesizer",
    "hide_unusable_torch_npu",
    "load",
    "load_language_model",
    "optimize",
    "stage",
]

_HOMES = {
    "Completion": "engine",
    "EncodedClip": "models",
    "GraphPool": "graph",
    "Graphed": "graph",
    "LanguageModel": "engine",
    "Request": "models",
    "Segment": "engine",
    "Speech": "engine",
    "Stream": "engine",
    "Synthesizer": "engine",
    "hide_unusable_torch_npu": "platform.host",
    "load": "engine",
    "load_language_model": "engine",
    "optimize": "porting",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'npu_tts' has no attribute {name!r}")
    import_module("npu_tts.platform.host").hide_unusable_torch_npu()
    return getattr(import_module(f"npu_tts.{_HOMES[name]}"), name)
