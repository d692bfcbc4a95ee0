"""Estimates the GiB that the stages would take on a card. The lint rules and the resolver both use it."""

import math
from dataclasses import dataclass

from npu_tts.config.document import Section
from npu_tts.config.findings import SHORTEST_CAP_SECONDS
from npu_tts.config.sglang import models
from npu_tts.config.sglang.effective import Instance, SglangConfig, valid
from npu_tts.config.sglang.models import GIB, PROMPT_TOKENS, Model
from npu_tts.config.sglang.schema import COUNT, SHARE

FRACTION, STATIC = "gpu_memory_fraction", "mem_fraction_static"
# Only these engines are told their stage's gpu_memory_fraction. The other engines ignore it.
SIZED_BY_FRACTION = (models.HIGGS, models.MOSS, models.MOSS_LOCAL)
_SGLANG_SHARE = 0.85  # assumed, where SGLang would choose one by itself
# A slot of dots.tts keeps, for each patch, five rows of its DiT's KV for every solver step and one more for scratch,
# and its encoder's KV twice. The widths and the encoder's depth are our assumption.
_DIT_BYTES, _ENCODER_BYTES, _TAIL_MARGIN = 5 * 18 * 1024 * 4, 2 * 2 * 24 * 1024 * 4, 1.15


def tail_gib(model: Model, streams: int, frames: int | None, steps: int) -> float:
    """The caches that dots.tts allocates beside the static pool when it batches."""
    if model is not models.DOTS or streams == 1 or frames is None:
        return 0
    return streams * frames * ((steps + 1) * _DIT_BYTES + _ENCODER_BYTES) * _TAIL_MARGIN / GIB


def request_tokens(model: Model) -> int:
    """What the KV cache must hold for one long passage, or for one request that names no length."""
    frames = max(model.request_frames, math.ceil(SHORTEST_CAP_SECONDS * model.frame_rate))
    return min(model.context, frames + PROMPT_TOKENS)


@dataclass(frozen=True)
class Share:
    """The size of the engine's static pool, which holds its weights and KV cache, and the key that sets it."""

    value: float
    section: Section
    key: str


def static_share(cfg: SglangConfig) -> Share:
    section, fraction = cfg.setting(STATIC), cfg.engine_stage[FRACTION]
    static = valid(section, STATIC, SHARE)
    if fraction and (cfg.model is models.MOSS or (cfg.model in SIZED_BY_FRACTION and not static)):
        return Share(fraction, cfg.engine_stage, FRACTION)
    return Share(static or cfg.model.static_share or _SGLANG_SHARE, section, STATIC)


class Card:
    """One device, with the stages that are placed on it."""

    def __init__(self, cfg: SglangConfig, device: int) -> None:
        self._cfg, self.device = cfg, device
        self.instances = cfg.by_device[device]
        self.free = cfg.hardware.free(device)
        self.engines = sum(instance.stage == cfg.model.engine for instance in self.instances)
        self._ranks = cfg.engine_stage["tp_size"]
        self.weights = cfg.weights_gib / self._ranks  # the GiB for one engine
        tail = tail_gib(cfg.model, cfg.streams, cfg.frame_cap, valid(cfg.factory, "num_steps", COUNT, 4))
        self.beside = self._side(self.instances) + self.engines * tail  # the GiB outside the static pools

    def _side(self, instances: list[Instance]) -> float:
        return sum(self._cfg.model.side_gib.get(instance.stage, 0) for instance in instances)

    @property
    def declared(self) -> list[float]:
        return [self._cfg.stages[instance.stage][FRACTION] or 0 for instance in self.instances]

    @property
    def shares(self) -> list[float]:
        """The declared shares. If an engine really takes more than it declares, its real share counts."""
        cfg = self._cfg
        taken = 0 if cfg.engine.get("kv_cache_bytes") else static_share(cfg).value
        pairs = zip(self.instances, self.declared, strict=True)
        shares = [max(share, taken) if instance.stage == cfg.model.engine else share for instance, share in pairs]
        return [share for share in shares if share]

    @property
    def scale(self) -> tuple[float, float]:
        """Return `more` and `base`, such that an engine's pool is (its share + more) x base GiB.

        SGLang takes its share of the memory that is free when the engine starts. MOSS-TTS takes its share of the whole
        card, and adds the shares of the earlier stages in its process. Without NVML it cannot see what those took.
        """
        cfg = self._cfg
        first = next(index for index, instance in enumerate(self.instances) if instance.stage == cfg.model.engine)
        before = self.instances[:first]
        if cfg.model is models.MOSS and cfg.engine_stage[FRACTION]:
            mates = [i.stage for i in before if i.process == self.instances[first].process]
            return sum(cfg.stages[stage][FRACTION] or 0 for stage in mates), cfg.hardware.total_gib
        return 0, max(self.free - self._side(before), 0)

    @property
    def pool(self) -> float:
        """The GiB of one engine's static pool."""
        if kv_bytes := valid(self._cfg.engine, "kv_cache_bytes", COUNT):
            return self.weights + kv_bytes / GIB
        more, base = self.scale
        return (static_share(self._cfg).value + more) * base

    @property
    def kv_tokens(self) -> int:
        return int((self.pool - self.weights) * GIB * self._ranks / self._cfg.model.kv_bytes)


def cards(cfg: SglangConfig) -> list[Card]:
    return [Card(cfg, device) for device in cfg.by_device]
