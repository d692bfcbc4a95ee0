"""The speech pipelines that stock vLLM-Omni ships. The rules and configs for them are in `omni/`."""

from dataclasses import dataclass

from npu_tts.config.ports import pipeline_of
from npu_tts.platform.releases import since


@dataclass(frozen=True)
class Kind:
    """Models that one stock pipeline serves, or the releases of a port that has none."""

    stock: str  # that pipeline, or else ours
    family: str  # the port's name
    stock_releases: range = range(0)
    architectures: tuple[str, ...] = ()  # of its stages

    @property
    def ours(self) -> str:
        return pipeline_of(self.family)


QWEN3_TTS = Kind("qwen3_tts", "qwen3_tts", since(16), ("Qwen3TTSTalkerForConditionalGeneration", "Qwen3TTSCode2Wav"))
VOXCPM = Kind("voxcpm", "voxcpm", range(20, 22), ("VoxCPMForConditionalGeneration",) * 2)
VOXCPM2 = Kind("voxcpm2", "voxcpm", since(20), ("VoxCPM2TalkerForConditionalGeneration",))
BY_NAME = {kind.stock: kind for kind in (QWEN3_TTS, VOXCPM, VOXCPM2)}
