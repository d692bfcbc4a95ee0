"""The models. Nothing outside this package knows one from another."""

from pathlib import Path

from npu_tts.errors import InputError
from npu_tts.models import qwen3_tts, voxcpm
from npu_tts.models.checkpoint import read_json
from npu_tts.models.clips import Clip, EncodedClip
from npu_tts.models.decoder import Chunk, Decoder
from npu_tts.models.interface import Family, Frontend, Prompt, Request

__all__ = [
    "FAMILIES",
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

FAMILIES: tuple[Family, ...] = (qwen3_tts.FAMILY, voxcpm.FAMILY)


def family_of(folder: Path) -> Family:
    """The family of the checkpoint in `folder`, by its config.json alone."""
    config = read_json(folder / "config.json")
    for family in FAMILIES:
        if family.recognises(config):
            return family
    found = {key: config[key] for key in ("model_type", "tokenizer_type", "architecture") if key in config}
    known = ", ".join(family.title for family in FAMILIES)
    raise InputError(f"{folder / 'config.json'} describes a model that npu-tts lacks: {found}. It has: {known}.")


def make_checkpoint(name: str, folder: Path, size: str = "tiny", seed: int = 0, frames: int | None = None) -> None:
    """Write seeded random weights in the layout of the release `name`. They make noise, not speech.

    The noise ends after about `frames` frames, or never if that is 0. Each family has its own default.
    """
    if size not in ("tiny", "deep", "real"):
        raise InputError(f"Unknown size {size!r}. Use tiny, deep or real.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Name a new one: nothing is overwritten.")
    wanted = name.rpartition("/")[2].lower()
    for family in FAMILIES:
        for release, alias in family.releases.items():
            if wanted in (release.lower(), alias):
                family.synthesise_checkpoint(release, folder, size, seed, frames)
                return
    known = ", ".join(f"{release} ({alias})" for family in FAMILIES for release, alias in family.releases.items())
    raise InputError(f"Unknown release {name!r}. Use one of: {known}.")
