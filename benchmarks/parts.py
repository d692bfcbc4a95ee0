"""The parts of the comparison: which programs run which models, and the speed-up that npu-tts aims for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Model:
    title: str
    release: str
    frame_samples: int
    in_stock: bool  # vLLM-Omni 0.30 has dropped VoxCPM 1.x
    gpu_peer: str
    targets: dict[str, float]  # by part: how many times as fast as the peer


MODELS = {
    "qwen": Model("Qwen3-TTS 0.6B", "qwen-customvoice", 1920, True, "faster", {"host": 50, "cpu": 2.5, "gpu": 3}),
    "voxcpm-0.5b": Model(
        "VoxCPM 0.5B", "voxcpm-0.5b", 1280, False, "makers_compiled", {"host": 50, "cpu": 1.5, "gpu": 2}
    ),
    "voxcpm-1.5": Model(
        "VoxCPM 1.5", "voxcpm-1.5", 7056, False, "makers_compiled", {"host": 50, "cpu": 1.25, "gpu": 2}
    ),
    "voxcpm2": Model("VoxCPM2", "voxcpm2", 7680, True, "makers_compiled", {"host": 50, "cpu": 1.25, "gpu": 2}),
}

TITLES = {
    "makers": "Reference implementation",
    "makers_compiled": "Reference implementation, compiled",
    "faster": "faster-qwen3-tts",
    "stock": "Stock vLLM-Omni",
    "ours_served": "npu-tts, served",
    "ours": "npu-tts",
}


@dataclass(frozen=True)
class Part:
    name: str
    device: str
    dtype: str
    size: str
    frames: tuple[int, int]  # the lengths of the short and the long run. They are a whole number of our chunks apart

    def peer(self, model: Model) -> str:
        return model.gpu_peer if self.name == "gpu" else "makers"

    def contenders(self, model: Model) -> list[str]:
        served = ["stock", "ours_served"] if self.name == "host" and model.in_stock else []
        return list(dict.fromkeys([*served, self.peer(model), "makers", "ours"]))


PARTS = {
    part.name: part
    for part in (
        Part("host", "npu", "bfloat16", "deep", (60, 160)),
        Part("cpu", "cpu", "float32", "deep", (8, 40)),
        Part("gpu", "cuda", "bfloat16", "real", (16, 80)),
    )
}
