"""The effective config that the lint rules check, together with its model, hardware and release."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from npu_tts.config import models, ports, stock_pipelines
from npu_tts.config.document import Section
from npu_tts.config.models import Model
from npu_tts.config.omni import deployment, options, schema
from npu_tts.config.omni.deployment import Deployment
from npu_tts.config.omni.flags import Flags
from npu_tts.config.stock_pipelines import ModelKind
from npu_tts.platform.hardware import Hardware

_GRAPH_MODES = {0: "NONE", 1: "PIECEWISE", 2: "FULL"}
_DTYPES = {"half": "float16", "float": "float32"}
PARALLEL_SIZES = "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"
_ON_FOR_STOCK_ONLY = (
    *("async_scheduling", "enable_prefix_caching", "output_connectors", "quantization", "compilation_config"),
    *("kv_cache_memory_bytes", "kv_cache_dtype", "silence_ban_frames"),
)


@dataclass(frozen=True)
class EffectiveConfig:
    """`top`, `stages` and `extra` hold only usable values. Mistyped and interpolated values are listed separately."""

    deployment: Deployment
    model: Model | None
    hardware: Hardware
    release: int
    flags: Flags
    kind: ModelKind | None
    top: Section
    stages: dict[int, Section]
    extra: Section  # the `extra` of the connector that carries codes to the vocoder
    mistyped: list[tuple[Section, str]]
    interpolated: list[tuple[Section, str]]  # OmegaConf resolves these when the server starts
    defaults_to_ours: bool = False  # the file names no pipeline, and the server would run it on ours

    @property
    def ours(self) -> bool:
        return is_ours(self.top)

    @property
    def served_by_ours(self) -> bool:
        return self.ours or self.defaults_to_ours

    @property
    def port(self) -> ports.Port | None:
        if self.model:
            return self.model.port
        return next((port for port in ports.registered() if self.kind and port.name == self.kind.port_name), None)

    @property
    def written_for_stock(self) -> bool:
        """Whether a file with no `pipeline` says anything that only upstream's stages would understand."""
        loaded, first = self.deployment, self.stages.get(0, Section(self.top.place))
        return bool(
            loaded.legacy
            or loaded.connectors
            or deployment.entries(loaded.merged).keys() - {0}
            or self.top.get("async_chunk")
            or "model_runner" in self.top
            or first.get("enforce_eager") is False
            or options.runtime_config(first.section("hf_overrides")).keys() - {stock_pipelines.STARTUP_LORA}
            or any(first.get(key) for key in _ON_FOR_STOCK_ONLY)
            or ranks(first) > 1
        )

    def stock(self, kind: ModelKind) -> bool:
        """Whether upstream's own stages serve a model of this kind."""
        named = self.top.get("pipeline", kind.stock) == kind.stock
        return self.kind is kind and not self.ours and bool(kind.architectures) and named

    def stage(self, stage_id: int, kind: ModelKind) -> Iterator[Section]:
        """Yield that stage if the stock stages serve this kind of model, and nothing otherwise."""
        if self.stock(kind) and stage_id in self.stages:
            yield self.stages[stage_id]

    @property
    def streams_chunks(self) -> bool:
        return self.stock(stock_pipelines.QWEN3_TTS) and self.top.get("async_chunk", not self.deployment.legacy)

    @property
    def frame_rate(self) -> float | None:
        rates = {
            model.frame_rate
            for model in ([self.model] if self.model else models.every_model())
            if model.kind is self.kind
        }
        return min(rates, default=None)


def is_ours(top: Section) -> bool:
    return str(top.get("pipeline")).startswith("npu_tts_")


def stage_count(kind: ModelKind | None, top: Section) -> int:
    if is_ours(top):
        return 1
    return len(kind.architectures) if kind and top.get("pipeline", kind.stock) == kind.stock else 0


def graph_mode(stage: Section) -> str | None:
    """NONE if the stage is eager, and None if the choice is left to vllm-ascend."""
    if stage.get("enforce_eager"):
        return "NONE"
    mode = compilation(stage).get("cudagraph_mode")
    return None if mode is None else _GRAPH_MODES.get(mode, "FULL") if type(mode) is int else str(mode).upper()


def compilation(stage: Section) -> Section:
    value = stage.get("compilation_config")
    return value if isinstance(value, Section) else Section(stage.place)


def dtype_of(stage: Section) -> str:
    return _DTYPES.get(stage.get("dtype", ""), stage.get("dtype", "auto"))


def devices_of(stage: Section) -> list[int] | None:
    """Every device that a replica of the stage runs on, or None if `devices` cannot be read."""
    parts = [part.strip() for part in str(stage.get("devices", 0)).split(",")]
    if not all(re.fullmatch(r"[0-9]{1,4}", part) for part in parts):
        return None
    devices, replicas = [int(part) for part in parts], min(stage.get("num_replicas", 1), 1024)
    if replicas > 1 and "devices" in stage and len(devices) == ranks(stage):  # a template for each replica
        return [replica * len(devices) + device for replica in range(replicas) for device in devices]
    return devices if "devices" in stage else devices * max(replicas, 1)


def ranks(stage: Section) -> int:
    return math.prod(stage.get(key, 1) for key in PARALLEL_SIZES)


def _kind_in(loaded: Deployment) -> ModelKind | None:
    """Guess the kind of model from the pipeline, the architecture or the keys that the file names."""
    first = loaded.stages.get(0, Section(loaded.top.place))
    for kind in reversed(models.every_kind()):
        if loaded.top.get("pipeline") in (kind.stock, kind.ours) or first.get("model_arch") in kind.architectures:
            return kind
    if stock_pipelines.RUNTIME_CONFIG in str(first.get("hf_overrides")):
        return stock_pipelines.VOXCPM2
    return stock_pipelines.QWEN3_TTS if "subtalker_sampling_params" in first else None


def codes_connector(loaded: Deployment) -> Section:
    """The connector that stage 0 sends on, or an empty section."""
    wiring = loaded.stages.get(0, Section(loaded.top.place)).get("output_connectors")
    name = wiring.get("to_stage_1") if isinstance(wiring, dict) else None
    return loaded.connectors.section(name) if isinstance(name, str) else Section(loaded.top.place)


def build(
    file: Section,
    model: Model | None,
    hardware: Hardware,
    release: int,
    flags: Flags | None = None,
    kind: ModelKind | None = None,
) -> EffectiveConfig:
    flags = flags or Flags()
    mistyped: list[tuple[Section, str]] = []
    interpolated: list[tuple[Section, str]] = []

    def usable(section: Section) -> Section:
        kept = Section(section.place)
        for key, value in section.items():
            if key in schema.TYPES and isinstance(value, str) and "${" in value:
                interpolated.append((section, key))
            elif key in schema.TYPES and value is not None and not schema.TYPES[key][1](value):
                mistyped.append((section, key))
            elif value is not None:
                kept.put(key, usable(value) if key == "default_sampling_params" else value, section.places[key])
        return kept

    loaded = deployment.load(file, release, flags)
    kind = model.kind if model else kind or _kind_in(loaded)
    count = 0 if loaded.legacy else stage_count(kind, loaded.top)
    loaded = deployment.with_stages(loaded, count, release, flags)
    read = schema.LEGACY_TOP_LEVEL if loaded.legacy else schema.TOP_LEVEL
    top = usable(loaded.top.pick(key for key, releases in read.items() if loaded.legacy or release in releases))
    stages = {n: usable(stage) for n, stage in sorted(loaded.stages.items()) if not count or n in range(count)}
    extra = usable(codes_connector(loaded).section("extra"))
    return EffectiveConfig(loaded, model, hardware, release, flags, kind, top, stages, extra, mistyped, interpolated)
