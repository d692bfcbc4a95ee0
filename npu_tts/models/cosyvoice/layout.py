"""The files of a CosyVoice folder. This imports no torch."""

from pathlib import Path
from typing import Any

from npu_tts.errors import InputError
from npu_tts.models.cosyvoice import hyperyaml

VERSIONS = (2, 3)
LANGUAGE, SPEAKER_MODEL, SPEAKERS = "CosyVoice-BlankEN", "campplus.onnx", "spk2info.pt"
WEIGHTS = LLM, FLOW, HIFT = "llm.pt", "flow.pt", "hift.pt"


def yaml_name(version: int) -> str:
    return f"cosyvoice{version}.yaml"


def speech_tokenizer(version: int) -> str:
    return f"speech_tokenizer_v{version}.onnx"


def version_of(folder: Path) -> int | None:
    return next((version for version in VERSIONS if (folder / yaml_name(version)).is_file()), None)


def read_yaml(folder: Path) -> tuple[int, dict[str, Any]]:
    if (version := version_of(folder)) is None:
        raise InputError(f"{folder} has neither {' nor '.join(map(yaml_name, VERSIONS))}.")
    return version, hyperyaml.read(folder / yaml_name(version), ("llm", "flow", "hift", "feat_extractor"))
