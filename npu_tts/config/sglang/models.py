"""The eight speech models of sglang-omni that we know: their codecs, limits and sizes."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from npu_tts.errors import InputError
from npu_tts.platform.model_files import read_json

GIB = 2**30
PROMPT_TOKENS = 512  # allowed for a request's text and reference clip


def _weights(billions: float) -> float:
    """The GiB of the weights at 16 bits. A published parameter count is rounded, so this adds a tenth."""
    return billions * 1.1e9 * 2 / GIB


@dataclass(frozen=True)
class Model:
    name: str
    hub_ids: str  # a regular expression
    architectures: tuple[str, ...]  # and model types, as a checkpoint's own files give them
    frame_rate: float  # the codec's sample rate, divided by its samples per frame
    context: int  # the tokens that the prompt and the frames share
    request_frames: int  # for a request that names no length
    weights_gib: float  # of the engine stage
    kv_bytes: int  # for one token: layers x KV heads x head size x 4
    side_gib: dict[str, float] = field(hash=False)  # our allowance for each other stage on a card
    engine: str = "tts_engine"
    cap_key: str | None = None  # under the engine's `factory`. Without one, only a request sets the length
    # The engine builder's defaults on an NPU. A `graph_batch` of None follows the streams.
    static_share: float | None = 0.85
    streams: int = 16
    graph_batch: int | None = None

    def seconds(self, frames: float) -> float:
        return frames / self.frame_rate


QWEN3 = Model(
    "Qwen3-TTS",
    r"Qwen/Qwen3-TTS-12Hz-(0\.6|1\.7)B-(Base|CustomVoice|VoiceDesign)",
    ("Qwen3TTSForConditionalGeneration", "qwen3_tts"),
    frame_rate=24000 / 1920,
    context=8192,
    request_frames=2048,
    weights_gib=_weights(1.8),
    kv_bytes=28 * 8 * 128 * 4,
    side_gib={"preprocessing": 1, "vocoder": 4},
    streams=64,
)
DOTS = Model(
    "dots.tts",
    r"(rednote-hilab|dots-studio)/dots\.tts(-[\w-]+)?",
    ("DotsTTSForConditionalGeneration", "DotsTtsModel", "dots_tts"),
    frame_rate=1 / 0.16,  # a frame here is a patch of latents
    context=2048,
    request_frames=500,
    weights_gib=_weights(2),
    kv_bytes=28 * 2 * 128 * 4,
    side_gib={"reference_encode": 1, "vocoder": 3},
    engine="latent_engine",
    cap_key="max_generate_length",
    static_share=0.2,
)
MOSS = Model(
    "MOSS-TTS",
    r"OpenMOSS-Team/MOSS-TTS(-v1\.\d)?",
    ("MossTTSDelayModel", "MossTTSDelay", "moss_tts_delay"),
    frame_rate=24000 / 1920,
    context=8192,
    request_frames=4096,
    weights_gib=_weights(8),
    kv_bytes=36 * 8 * 128 * 4,
    side_gib={"preprocessing": 2.5, "vocoder": 5},
    static_share=None,
)
MOSS_LOCAL = replace(
    MOSS,
    name="MOSS-TTS-Local",
    hub_ids=r"OpenMOSS-Team/MOSS-TTS-Local(-Transformer)?(-v1\.\d)?",
    architectures=("MossTTSLocalModel", "MossTTSLocal", "moss_tts_local"),
    weights_gib=_weights(4),
    side_gib={"preprocessing": 3, "vocoder": 6},
    static_share=0.5,
)
S2_PRO = Model(
    "S2-Pro",
    r"fishaudio/s2-pro",
    ("FishQwen3OmniForCausalLM", "fish_qwen3_omni"),
    frame_rate=44100 / 2048,
    context=4096,
    request_frames=1024,
    weights_gib=_weights(4.4),
    kv_bytes=36 * 8 * 128 * 4,
    side_gib={"preprocessing": 4, "vocoder": 3},
    cap_key="max_new_tokens",
    static_share=0.75,
    graph_batch=16,
)
VOXTRAL = Model(
    "Voxtral",
    r"mistralai/Voxtral-4B-TTS(-\d{4})?",
    ("VoxtralTTSForConditionalGeneration", "voxtral_tts"),
    frame_rate=24000 / 1920,
    context=8192,
    request_frames=4096,
    weights_gib=_weights(4),
    kv_bytes=26 * 8 * 128 * 4,
    side_gib={"vocoder": 2},
    engine="tts_generation",
)
ZONOS2 = Model(
    "ZONOS2",
    r"Zyphra/ZONOS2",
    ("Zonos2ForCausalLM", "Zonos2Model", "Zonos2", "zonos2"),
    frame_rate=44100 / 512,
    context=6144,
    request_frames=1024,
    weights_gib=14.34,  # measured upstream, in bf16 (platforms/xpu.py)
    kv_bytes=28 * 4 * 128 * 4,
    side_gib={"preprocessing": 0.1, "speaker_encode": 0.5, "vocoder": 1.5},
    static_share=0.5,
    graph_batch=16,
)
HIGGS = Model(
    "Higgs",
    r"bosonai/higgs-(audio-v3-tts|tts-3)(-4b)?",
    ("HiggsMultimodalQwen3ForConditionalGeneration", "higgs_multimodal_qwen3"),
    frame_rate=24000 / 960,  # not the 75 that upstream's comments give
    context=4096,
    request_frames=2048,
    weights_gib=_weights(4),
    kv_bytes=36 * 8 * 128 * 4,
    side_gib={"audio_encoder": 1, "vocoder": 3},
    cap_key="max_new_tokens",
    streams=64,
    graph_batch=64,
)
MODELS = (QWEN3, DOTS, MOSS, MOSS_LOCAL, S2_PRO, VOXTRAL, ZONOS2, HIGGS)
NAMES = ", ".join(model.name for model in MODELS)


def find(name: str) -> Model | None:
    """The model of a hub id, or of a folder by its own files."""
    described = _described(name)
    if described is None:
        return next((m for m in MODELS if re.fullmatch(m.hub_ids, name.partition("@")[0], re.IGNORECASE)), None)
    listed = described.get("architectures")
    for kind in [*(listed if isinstance(listed, list) else []), described.get("model_type")]:
        for model in MODELS:
            if kind in model.architectures:
                return model
    return None


def weights_gib(model: Model, name: str) -> float:
    """The GiB of the checkpoint `name`. If its size is unknown, the largest size of the model is assumed."""
    described = _described(name)
    talker = (described or {}).get("talker_config")
    small = talker.get("hidden_size") == 1024 if isinstance(talker, dict) else "-0.6b-" in name.lower()
    return _weights(0.85) if model is QWEN3 and small else model.weights_gib


def _described(name: str) -> dict[str, Any] | None:
    """The contents of the folder's JSON configs, or None if `name` is not a folder."""
    if not os.path.isdir(name):  # noqa: PTH112  # Path.is_dir raises an error on a name that is too long
        return None
    described: dict[str, Any] = {}
    for file in "params.json", "config.json":
        with suppress(InputError, OSError):
            described |= read_json(Path(name) / file)
    return described
