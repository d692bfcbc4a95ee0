"""Where a checkpoint's parts are, and whether it is a fine-tune. `doctor` reads this too, so it imports no torch."""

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
    """A fine-tune that was saved at the top of a copy of the release is what its owner means to run."""
    return folder / "LLM" if (folder / "LLM").is_dir() and not first_of(folder, WEIGHT_FILES).exists() else folder


def home_of(folder: Path, part: str = CODEC) -> Path | str:
    """The folder that holds `part`, or else the name of a folder or a hub id to take it from."""
    homes = (folder, folder.absolute().parent) if folder.absolute().name == "LLM" else (folder,)
    return next((home for home in homes if (home / part).is_dir()), os.environ.get(CODEC_VARIABLE) or RELEASE)


def is_fine_tune(folder: Path) -> bool:
    """Only the release has its language model in LLM/ beside BiCodec/, with a config that nobody has saved anew."""
    language = language_folder(folder).absolute()
    config = read_json(language / "config.json")
    saved_anew = config.get("transformers_version", SAVED_BY) != SAVED_BY or "unsloth_version" in config
    moved = language.name != "LLM" or not (language.parent / CODEC).is_dir()
    return saved_anew or moved or any(map(adapter_in, (folder, language)))


def files_of(folder: Path) -> list[Path]:
    """A codec that comes from a hub is downloaded as the model loads, so it is not among them."""
    language, home = language_folder(folder), home_of(folder)
    tokenizer = (
        ["vocab.json", "merges.txt"] if first_of(language, _TOKENIZERS).name == "vocab.json" else _TOKENIZERS[:1]
    )
    files = [language / "config.json", first_of(language, WEIGHT_FILES), *(language / name for name in tokenizer)]
    from_hub = isinstance(home, str) and home.count("/") == 1 and home[0] not in "./~" and not Path(home).exists()
    return files if from_hub else files + [Path(home).expanduser() / name for name in CODEC_FILES]
