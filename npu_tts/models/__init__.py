"""The ports, one folder each, and what they share. Nothing outside a port's folder names it.

The names below are imported on first use, so that a port's registration can be read without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from npu_tts.models.clips import Clip, EncodedClip
    from npu_tts.models.decoder import Chunk, Decoder
    from npu_tts.models.families import family_of, make_checkpoint
    from npu_tts.models.interface import Family, Frontend, Prompt, Request

__all__ = [
    "Chunk",
    "Clip",
    "Decoder",
    "EncodedClip",
    "Family",
    "Frontend",
    "Prompt",
    "Request",
    "family_of",
    "make_checkpoint",
]

_HOMES = {
    **dict.fromkeys(("Clip", "EncodedClip"), "clips"),
    **dict.fromkeys(("Chunk", "Decoder"), "decoder"),
    **dict.fromkeys(("family_of", "make_checkpoint"), "families"),
    **dict.fromkeys(("Family", "Frontend", "Prompt", "Request"), "interface"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
