"""The config files that come with the installed vLLM-Omni, found without importing it."""

import importlib.util
from pathlib import Path

from npu_tts.config import document
from npu_tts.config.document import Section
from npu_tts.config.models import Model

_FOLDERS = "deploy", "model_executor/stage_configs"


def home() -> Path:
    """The package's folder. If it is not installed, one that does not exist."""
    spec = importlib.util.find_spec("vllm_omni")
    return Path(spec.origin).resolve().parent if spec and spec.origin else Path(__file__) / "vllm_omni"


def locate(name: str) -> Path:
    """As upstream: a bare name may be one of its own files."""
    path, own = Path(name), home() / "deploy" / name
    return own if not path.exists() and path.parent == Path() and own.exists() else path


def original(file: Section, model: Model) -> Path | None:
    """The file of upstream's that this is, or is an unchanged copy of."""
    if "base_config" in file:
        base = Path(file.place.file).parent / str(file["base_config"])
        same_base = base.is_file() and any(document.read(base) == theirs for _, theirs in _files(model))
        if not same_base:
            return None
    return next((path for path, theirs in _files(model) if theirs == file), None)


def _files(model: Model) -> list[tuple[Path, Section]]:
    paths = [path for folder in _FOLDERS for path in sorted((home() / folder).glob(f"{model.kind.stock}*.yaml"))]
    files = [(path, document.read(path)) for path in paths]
    return [(path, file) for path, file in files if file.pick(("stages", "stage_args", "base_config"))]
