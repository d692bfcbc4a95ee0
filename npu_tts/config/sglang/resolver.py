"""Chooses an sglang-omni config for a model and its cards, with the reason for each choice."""

import math
from dataclasses import dataclass
from typing import Any

from npu_tts.config.document import Place, Section
from npu_tts.config.findings import LARGEST_SHARE
from npu_tts.config.resolution import PROFILES, Choice, Resolution
from npu_tts.config.sglang import memory, models
from npu_tts.config.sglang.effective import RELEASE, SglangConfig
from npu_tts.config.sglang.memory import FRACTION, STATIC, Card
from npu_tts.config.sglang.models import GIB, PROMPT_TOKENS, Model
from npu_tts.config.sglang.pipelines import PIPELINES, default_class
from npu_tts.config.sglang.rules_npu import unproven
from npu_tts.config.sglang.rules_speech import batches, request_limits
from npu_tts.errors import InputError
from npu_tts.platform import chips
from npu_tts.platform.hardware import Hardware

_STREAMS = {"latency": 16, "throughput": 64, "safe": 4}
# Higgs and S2-Pro take the lesser of their cap and the request's own, so a high one costs nothing.
# dots.tts allocates caches for the whole of its cap.
_CAP_SECONDS = {models.HIGGS: 300, models.S2_PRO: 300, models.DOTS: 128}
_MARGIN_GIB = 2  # in the pool, since the weights' size is an estimate
_SMALLEST_SHARE = 0.1  # MOSS-TTS-Local refuses less
_COMPILE = "torch.compile is untried on an NPU for this model."
_EAGER = {  # beside the engine's own graphs: by model, the stage and its factory's keys
    models.QWEN3: ("vocoder", ("initial_cuda_graph", "followup_cuda_graph", "incremental_codec_cuda_graph")),
    models.DOTS: ("vocoder", ("enable_streaming_audio_vae_cuda_graph",)),
    models.MOSS: ("vocoder", ("vocoder_cuda_graph",)),
    models.MOSS_LOCAL: ("vocoder", ("vocoder_cuda_graph",)),
    models.ZONOS2: ("tts_engine", ("frame_graph",)),
}


@dataclass(frozen=True)
class _PoolSize:
    streams: int
    share: float
    reason: str


class _Resolver:
    def __init__(self, name: str, model: Model, hardware: Hardware, profile: str, devices: tuple[int, ...]) -> None:
        self.name, self.model, self.hardware, self.profile, self.devices = name, model, hardware, profile, devices
        self.pipeline = PIPELINES[default_class(model)]
        self.tree: dict[str, Any] = {"config_cls": default_class(model), "model_path": name}
        self.cap = math.ceil(_CAP_SECONDS[model] * model.frame_rate) if model in _CAP_SECONDS else None
        self.on_card = [stage for stage, facts in self.pipeline.stages.items() if facts.defaults["gpu"] is not None]

    def set(self, stage: str, path: str, value: Any, reason: str | None = None) -> None:
        *groups, key = path.split(".")
        section = self.tree
        for group in "stages", stage, *groups:
            section = section.setdefault(group, {})
        section[key] = Choice(value, reason) if reason else value

    def place(self) -> None:
        for stage in self.on_card if self.devices[0] else ():
            self.set(stage, "gpu", self.devices[0])
        if len(self.devices) > 1:
            processes = dict.fromkeys(self.pipeline.stages[stage].defaults["process"] for stage in self.on_card)
            policy = {"num_replicas": len(self.devices), "replica_devices": list(self.devices)}
            self.tree["processes"] = Choice(
                dict.fromkeys(processes, policy), "Each card gets a replica of every stage."
            )

    def size(self) -> None:
        model, total = self.model, self.hardware.total_gib
        sides = [stage for stage in self.on_card if stage != model.engine]
        # Processes that share a card must each say what they take.
        declares = len({self.pipeline.stages[stage].defaults["process"] for stage in self.on_card}) > 1
        for stage in sides if declares else ():
            gib = model.side_gib[stage]
            self.set(stage, FRACTION, math.ceil(1000 * gib / total) / 1000, f"{gib:g} GiB of the card's {total:g}.")
            if "total_reserve_bytes" in self.pipeline.stages[stage].defaults:
                self.set(stage, "total_reserve_bytes", None, "gpu_memory_fraction replaces this key.")
        pool = self._size_pool()
        if declares:
            self.set(model.engine, FRACTION, pool.share, pool.reason if model in memory.SIZED_BY_FRACTION else None)
        if model not in memory.SIZED_BY_FRACTION:
            group = "factory" if STATIC in self.pipeline.takes(model.engine) else "engine"
            self.set(model.engine, f"{group}.{STATIC}", pool.share, pool.reason)
        most, limit = self._most_streams()
        reason = limit if pool.streams == most else f"The usual {most} streams do not fit in the free memory."
        self.set(model.engine, "engine.max_running_requests", pool.streams, reason)
        if model.graph_batch and model is not models.S2_PRO:
            self.set(model.engine, "engine.cuda_graph_max_bs", pool.streams, "The graphs must cover every batch.")

    def _most_streams(self) -> tuple[int, str]:
        if self.model is models.DOTS and not batches(self.name):
            return 1, "Only a MeanFlow checkpoint (dots.tts-mf) can batch, and this one is not known to be."
        if self.model is models.S2_PRO and self.profile == "throughput":
            return 16, "S2-Pro's graphs stop at 16 on an NPU."
        return _STREAMS[self.profile], f"The {self.profile} profile allows this many streams."

    def _size_pool(self) -> _PoolSize:
        """Size the pool for the fullest card. The streams are halved until each can hold a long request."""
        model, draft = self.model, Section.of(Resolution("", self.tree, "", "").config, Place("plan"))
        card = Card(
            SglangConfig(draft, self.pipeline, self.name, self.hardware), min(self.devices, key=self.hardware.free)
        )
        more, base = card.scale
        side = sum(model.side_gib.get(stage, 0) for stage in self.on_card)
        others = sum(card.declared) - (self.pipeline.stages[model.engine].defaults[FRACTION] or 0)
        stream_gib = memory.request_tokens(model) * model.kv_bytes / GIB
        streams = self._most_streams()[0]
        while True:
            beside = side + memory.tail_gib(model, streams, self.cap, steps=4)
            room = min(LARGEST_SHARE * card.free - beside, (LARGEST_SHARE - others + more) * base)
            wanted = card.weights + _MARGIN_GIB + streams * stream_gib
            share = max(math.ceil(1000 * (wanted / base - more)) / 1000, _SMALLEST_SHARE) if base else 1
            if base and (share + more) * base <= room:
                break
            if streams == 1:
                raise InputError(
                    f"{model.name} needs about {(wanted + beside) / LARGEST_SHARE:.1f} GiB: {wanted:.1f} for its "
                    f"weights and one stream's KV cache, {beside:.1f} for its other stages, and a tenth spare. "
                    f"Device {card.device} has {card.free:.1f} GiB free. Free some, or use a larger card."
                )
            streams //= 2
        reason = f"{card.weights:.1f} GiB of weights, and a KV cache for {streams} long requests at least."
        if model is models.ZONOS2:
            grown = (model.static_share or 0) + card.weights / 2 / base
            share = max(share, math.floor(1000 * min(grown, room / base)) / 1000)
            reason += " The default of 0.5 is for 8-bit weights, so it grows by what bf16 adds."
        pool = (share + more) * base
        return _PoolSize(streams, share, f"The pool takes {pool:.1f} of {card.free:.1f} free GiB. It holds {reason}")

    def set_lengths(self) -> None:
        model = self.model
        if self.cap:
            reason = f"This allows {_CAP_SECONDS[model]} seconds at {model.frame_rate:.3g} frames a second."
            if self.cap > model.context - PROMPT_TOKENS:
                reason += " A long speech then reaches the end of the context before it reaches this cap."
            self.set(model.engine, f"factory.{model.cap_key}", self.cap, reason)
        if model is models.HIGGS and self.profile != "throughput":
            reason = "The first chunk is 20 frames. With the default of 75 next, playback needs an RTF near 0.3."
            self.set("vocoder", "factory.stream_stride", 40, reason)
            self.set("vocoder", "factory.stream_followup_stride", 40)

    def adapt_to_chip(self) -> None:
        model, chip = self.model, self.hardware.chip
        if model is models.ZONOS2:
            lacks = "may lack" if chip.family is chips.UNKNOWN else "lacks"
            why = f"it is untried on {chip.name}" if chip.family.fp8 else f"{chip.name} {lacks} it"
            self.set(model.engine, "factory.fp8", False, f"fp8 is on by default, but {why}.")
            self.set(model.engine, "factory.dtype", "bfloat16")
            self.set(model.engine, "factory.compile_sampler", False, _COMPILE)
        if model in (models.ZONOS2, models.VOXTRAL) or (model is models.HIGGS and self.profile == "safe"):
            self.set(model.engine, "engine.enable_torch_compile", False, _COMPILE)
        for stage in (model.engine, "vocoder") if model is models.DOTS else ():
            self.set(stage, "factory.optimize", False, _COMPILE)
        for stage in self.pipeline.stages if "bfloat16" not in chip.family.dtypes else ():
            self.set(stage, "factory.dtype", "float16", f"{chip.name} has no bfloat16.")
        if self.profile == "safe" or not chip.family.sglang_graphs:
            reason = "The safe profile is eager." if self.profile == "safe" else f"Graphs are untried on {chip.name}."
            self.set(model.engine, "engine.disable_cuda_graph", True, reason)
            stage, keys = _EAGER.get(model, ("", ()))
            for key in keys:
                self.set(stage, f"factory.{key}", False)


def _refuse(name: str, model: Model, hardware: Hardware, profile: str, devices: tuple[int, ...]) -> None:
    chip, present = hardware.chip, len(hardware.free_gib)
    if profile not in PROFILES:
        raise InputError(f"Unknown profile {profile!r}. Use one of: {', '.join(PROFILES)}.")
    if not devices or len(set(devices)) < len(devices) or min(devices) < 0:
        raise InputError("Name one device or more, each once.")
    if present and max(devices) >= present:
        raise InputError(f"There is no device {max(devices)}: this host has 0 to {present - 1}.")
    if "bfloat16" not in chip.family.dtypes and model is not models.QWEN3:
        raise InputError(f"sglang-omni runs {name} in bfloat16, which {chip.name} lacks. Use a chip that has it.")


def resolve(name: str, hardware: Hardware, profile: str, devices: tuple[int, ...], notes: list[str]) -> Resolution:
    model = models.find(name)
    if model is None:
        raise InputError(f"{name} is not a hub id or folder of a model that we know on sglang-omni: {models.NAMES}.")
    _refuse(name, model, hardware, profile, devices)
    resolver = _Resolver(name, model, hardware, profile, devices)
    resolver.place()
    resolver.size()
    resolver.set_lengths()
    resolver.adapt_to_chip()
    chip = hardware.chip
    unknown = chip.family is chips.UNKNOWN and f"{chip.name} is not a chip that we know, so it gets the plain path."
    return Resolution(
        f"{model.name} on {chip.name}, for sglang-omni {RELEASE}: the {profile} profile.",
        resolver.tree,
        "sglang-omni",
        "sgl-omni serve --config FILE",
        tuple(text for text in (unproven(model), request_limits(model), unknown, *notes) if text),
    )
