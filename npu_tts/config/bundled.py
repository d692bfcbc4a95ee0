"""Finds the config files that come with the installed vLLM-Omni, without importing it."""

import importlib.util
from pathlib import Path

from npu_tts.config import document
from npu_tts.config.document import Section
from npu_tts.config.models import Model

_FOLDERS = "deploy", "model_executor/stage_configs"


def home() -> Path:
    """The folder of vLLM-Omni. If it is not installed, this is a folder that does not exist."""
    spec = importlib.util.find_spec("vllm_omni")
    return Path(spec.origin).resolve().parent if spec and spec.origin else Path(__file__) / "vllm_omni"


def locate(name: str) -> Path:
    """A name with no folder may be one of vLLM-Omni's own files. Upstream looks names up in the same way."""
    path, own = Path(name), home() / "deploy" / name
    return own if not path.exists() and path.parent == Path() and own.exists() else path


def original(file: Section, model: Model) -> Path | None:
    """If `file` equals one of vLLM-Omni's own files for this model, return the path of that file."""
    files = _files(model)
    if "base_config" in file:
        base = Path(file.place.file).parent / str(file["base_config"])
        if not base.is_file() or document.read(base) not in files.values():
            return None
    return next((path for path, theirs in files.items() if theirs == file), None)


def _files(model: Model) -> dict[Path, Section]:
    paths = [path for folder in _FOLDERS for path in sorted((home() / folder).glob(f"{model.kind.stock}*.yaml"))]
    files = {path: document.read(path) for path in paths}
    return {path: file for path, file in files.items() if file.pick(("stages", "stage_args", "base_config"))}
