"""What a config needs to know of a model, with no torch and no network."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_tts.config import ports
from npu_tts.errors import InputError
from npu_tts.platform.model_files import read_json
from npu_tts.platform.releases import since


@dataclass(frozen=True)
class Kind:
    """Models that one stock pipeline serves, or the releases of one port, which has none."""

    stock: str  # that pipeline
    family: str  # ours
    stock_releases: range
    architectures: tuple[str, ...]  # of its stages
    files: tuple[tuple[str, ...], ...]  # that a checkpoint needs, each with its alternatives
    port: ports.Port | None = None

    @property
    def ours(self) -> str:
        return f"npu_tts_{self.family}"


_QWEN_FILES = "config.json", "generation_config.json", "model.safetensors", "vocab.json", "merges.txt"
_CODEC_FILES = "speech_tokenizer/config.json", "speech_tokenizer/model.safetensors"
_VOX_FILES = (
    ("config.json",),
    ("tokenizer.json",),
    ("model.safetensors", "pytorch_model.bin"),
    ("audiovae.safetensors", "audiovae.pth"),
)
QWEN3_TTS = Kind(
    "qwen3_tts",
    "qwen3_tts",
    since(16),
    ("Qwen3TTSTalkerForConditionalGeneration", "Qwen3TTSCode2Wav"),
    tuple((name,) for name in (*_QWEN_FILES, *_CODEC_FILES)),
)
VOXCPM = Kind("voxcpm", "voxcpm", range(20, 22), ("VoxCPMForConditionalGeneration",) * 2, _VOX_FILES)
VOXCPM2 = Kind("voxcpm2", "voxcpm", since(20), ("VoxCPM2TalkerForConditionalGeneration",), _VOX_FILES)
KINDS = QWEN3_TTS, VOXCPM, VOXCPM2


@dataclass(frozen=True)
class Model:
    hub_id: str
    kind: Kind
    parameters: int  # without the vocoder
    vocoder_parameters: int  # with the encoder that goes with it
    kv_values: int  # per position
    frame_rate: float  # frames per second of speech
    clones_only: bool = False
    clones: bool = True
    own_files: tuple[tuple[str, ...], ...] = ()  # beside its kind's

    @property
    def name(self) -> str:
        return self.hub_id.partition("/")[2]


def _qwen(name: str, parameters: int) -> Model:
    clones = name.endswith("Base")
    return Model(f"Qwen/Qwen3-TTS-12Hz-{name}", QWEN3_TTS, parameters, 170_557_441, 57_344, 12.5, clones, clones)


# A test holds these against the models' own tensor lists.
MODELS = (
    _qwen("0.6B-CustomVoice", 905_788_672),
    _qwen("0.6B-Base", 914_643_008),
    _qwen("1.7B-CustomVoice", 1_916_676_352),
    _qwen("1.7B-Base", 1_928_677_440),
    _qwen("1.7B-VoiceDesign", 1_916_676_352),
    Model("openbmb/VoxCPM-0.5B", VOXCPM, 652_287_296, 75_355_202, 7_680, 12.5),
    Model("openbmb/VoxCPM1.5", VOXCPM, 801_729_856, 86_483_330, 8_192, 6.25),
    Model("openbmb/VoxCPM2", VOXCPM2, 2_290_004_544, 94_213_957, 18_432, 6.25),
)
_BY_NAME = {name.lower(): model for model in MODELS for name in (model.hub_id, model.name)}
_TASKS = {"base": "Base", "voice_design": "VoiceDesign"}


def described_by(config: Mapping[str, Any]) -> Model | None:
    """The release that a config.json belongs to, or that it was tuned from. None for any other model."""
    if config.get("model_type") == "qwen3_tts" and config.get("tokenizer_type") == "qwen3_tts_tokenizer_12hz":
        task = _TASKS.get(str(config.get("tts_model_type")), "CustomVoice")
        size = "0.6B" if config.get("tts_model_size") == "0b6" and task != "VoiceDesign" else "1.7B"
        return _BY_NAME[f"qwen3-tts-12hz-{size}-{task}".lower()]
    architecture = str(config.get("architecture")).lower()
    if architecture == "voxcpm":
        return _BY_NAME["voxcpm-0.5b" if config.get("patch_size", 2) == 2 else "voxcpm1.5"]
    return _BY_NAME["voxcpm2"] if architecture == "voxcpm2" else None


@functools.cache
def _kind(port: ports.Port) -> Kind:
    return Kind(f"npu_tts_{port.name}", port.name, range(0), (), (), port)


def _model(port: ports.Port, release: ports.Release) -> Model:
    sizes = release.parameters, release.vocoder_parameters, release.kv_values
    return Model(release.hub_id, _kind(port), *sizes, release.frame_rate, False, release.clones, release.files)


def every_kind() -> tuple[Kind, ...]:
    return *KINDS, *map(_kind, ports.registered())


def every_model() -> tuple[Model, ...]:
    return *MODELS, *(_model(port, release) for port in ports.registered() for release in port.releases)


def reader(folder: Path) -> ports.Reader:
    return functools.cache(lambda name: read_json(folder / name) if (folder / name).exists() else None)


def ported(read: ports.Reader) -> Model | None:
    return next((_model(port, release) for port in ports.registered() if (release := port.describes(read))), None)


def described(read: ports.Reader) -> Model | None:
    """As `described_by`, with the ports, which may read other files too."""
    return described_by(read("config.json") or {}) or ported(read)


def in_folder(folder: Path) -> Model | None:
    """Raises InputError if it is no model's folder at all."""
    if (model := described(reader(folder))) is None:
        read_json(folder / "config.json")
    return model


def folder_of(name: str) -> Path | None:
    """A folder, or a hub id's folder in Hugging Face's cache."""
    if Path(name).expanduser().is_dir():
        return Path(name).expanduser()
    if name.count("/") != 1 or name.startswith((".", "/", "~")):
        raise InputError(f"{name} is neither a folder nor a hub id such as {MODELS[0].hub_id}.")
    from huggingface_hub import try_to_load_from_cache

    for file in ("config.json", *(f"{p.config_folder}/config.json" for p in ports.registered() if p.config_folder)):
        try:
            found = try_to_load_from_cache(name, file)
        except ValueError as error:
            raise InputError(f"{name} is neither a folder nor a hub id: {error}") from None
        if isinstance(found, str):
            return Path(found).parents[file.count("/")]
    return None


def find(name: str) -> Model | None:
    """By its config files or its released name. None if it is some other model."""
    if not Path(name).is_dir():
        for model in MODELS if name.lower() in _BY_NAME else every_model():
            if name.lower() in (model.hub_id.lower(), model.name.lower()):
                return model
    folder = folder_of(name)
    return in_folder(folder) if folder else None
