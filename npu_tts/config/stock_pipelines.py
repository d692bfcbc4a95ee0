"""The speech pipelines that stock vLLM-Omni ships. The rules and configs for them are in `omni/`."""

from dataclasses import dataclass

from npu_tts.config.ports import pipeline_of
from npu_tts.platform.releases import since


@dataclass(frozen=True)
class ModelKind:
    """The models that one stock pipeline serves. If a port has no stock pipeline, all its releases are one kind."""

    stock: str  # the name of the stock pipeline, or of ours if there is none
    port_name: str
    stock_releases: range = range(0)
    architectures: tuple[str, ...] = ()  # one for each stock stage
    stage_keys: tuple[str, ...] = ()  # settings that only some models read, on stock's pipeline and on ours
    lora_releases: range = range(0)  # the releases whose stock stage merges the adapter at STARTUP_LORA

    @property
    def ours(self) -> str:
        return pipeline_of(self.port_name)


# A mapping under `hf_overrides`, and one of its keys. See vllm_omni/model_executor/models/voxcpm2/runtime_config.py.
RUNTIME_CONFIG, STARTUP_LORA = "voxcpm2_runtime_config", "startup_lora_path"
_VOICES = ("custom_voice_dir",)

QWEN3_TTS = ModelKind(
    "qwen3_tts",
    "qwen3_tts",
    since(16),
    ("Qwen3TTSTalkerForConditionalGeneration", "Qwen3TTSCode2Wav"),
    (*_VOICES, "subtalker_sampling_params", "task_type"),
)
VOXCPM = ModelKind("voxcpm", "voxcpm", range(20, 22), ("VoxCPMForConditionalGeneration",) * 2, _VOICES)
VOXCPM2 = ModelKind("voxcpm2", "voxcpm", since(20), ("VoxCPM2TalkerForConditionalGeneration",), _VOICES, since(30))
BY_NAME = {kind.stock: kind for kind in (QWEN3_TTS, VOXCPM, VOXCPM2)}
