"""The resolver's output for each model family and kind of chip, shipped to be read and copied."""

from pathlib import Path

from npu_tts.platform import chips

_FOLDER = Path(__file__).parents[1] / "stage_configs"
_SUFFIXES = {chips.A2: "", chips.A3: "", chips.P310: "_310p"}


def stage_config(model_family: str, chip_family: chips.Family) -> Path | None:
    """Our vLLM-Omni deploy file for this model on these chips, or None if we have none."""
    if chip_family not in _SUFFIXES:
        return None
    return (_FOLDER / f"{model_family}{_SUFFIXES[chip_family]}.yaml").resolve()
