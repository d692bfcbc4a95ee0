"""Finds a checkpoint's parts, and tells whether it is a fine-tune. `doctor` uses this too, so it imports no torch."""

import os
from pathlib import Path

from npu_tts.platform.model_files import WEIGHT_FILES, adapter_in, first_of, read_json

RELEASE = "SparkAudio/Spark-TTS-0.5B"
CODEC_VARIABLE = "NPU_TTS_SPARK_CODEC"
CODEC, WAV2VEC = "BiCodec", "wav2vec2-large-xlsr-53"
CODEC_FILES = ("config.yaml", "BiCodec/config.yaml", "BiCodec/model.safetensors")
SAVED_BY = "4.43.1"  # the transformers_version of the release's LLM/config.json
_TOKENIZERS = ("tokenizer.json", "vocab.json")


def language_folder(folder: Path) -> Path:
    """If weights were saved at the top of a copy of the release, they are a fine-tune, and they are used."""
    return folder / "LLM" if (folder / "LLM").is_dir() and not first_of(folder, WEIGHT_FILES).exists() else folder


def codec_source(folder: Path, part: str = CODEC) -> Path | str:
    """Return the folder that holds `part`, or else the name of a folder or a hub id to take it from."""
    roots = (folder, folder.absolute().parent) if folder.absolute().name == "LLM" else (folder,)
    return next((root for root in roots if (root / part).is_dir()), os.environ.get(CODEC_VARIABLE) or RELEASE)


def is_fine_tune(folder: Path) -> bool:
    """In the release, the language model is in LLM/ beside BiCodec/, and its config has not been saved again."""
    language = language_folder(folder).absolute()
    config = read_json(language / "config.json")
    saved_again = config.get("transformers_version", SAVED_BY) != SAVED_BY or "unsloth_version" in config
    moved = language.name != "LLM" or not (language.parent / CODEC).is_dir()
    return saved_again or moved or any(map(adapter_in, (folder, language)))


def files_of(folder: Path) -> list[Path]:
    """A codec from a hub is not listed, because it is downloaded when the model loads."""
    language, root = language_folder(folder), codec_source(folder)
    tokenizer = (
        ["vocab.json", "merges.txt"] if first_of(language, _TOKENIZERS).name == "vocab.json" else _TOKENIZERS[:1]
    )
    files = [language / "config.json", first_of(language, WEIGHT_FILES), *(language / name for name in tokenizer)]
    from_hub = isinstance(root, str) and root.count("/") == 1 and root[0] not in "./~" and not Path(root).exists()
    return files if from_hub else files + [Path(root).expanduser() / name for name in CODEC_FILES]
