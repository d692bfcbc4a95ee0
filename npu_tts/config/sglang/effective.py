"""The effective sglang-omni config that the lint rules check."""

import contextlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from npu_tts.config.document import Section
from npu_tts.config.findings import RuleSet
from npu_tts.config.sglang import models
from npu_tts.config.sglang.loader import Loader
from npu_tts.config.sglang.pipelines import Pipeline
from npu_tts.config.sglang.schema import COUNT, Field
from npu_tts.platform.hardware import Hardware

RELEASE = "0.1.9"


def valid(section: Section, key: str, field: Field, default: Any = None) -> Any:
    """Return the value if it is set and valid for `field`, or else `default`. Another rule reports an invalid one."""
    with contextlib.suppress(ValueError):
        if (value := field.read(section.get(key))) is not None:
            return value
    return default


@dataclass(frozen=True)
class Instance:
    """One rank of one replica of a stage."""

    stage: str
    process: str
    device: int


class SglangConfig:
    def __init__(self, document: Section, pipeline: Pipeline, model_name: str | None, hardware: Hardware) -> None:
        loader = Loader(document, pipeline)
        self.document, self.pipeline, self.hardware = document, pipeline, hardware
        self.top, self.refused, self._written = loader.effective, loader.refused, loader.written
        self.model, self.chip = pipeline.model, hardware.chip
        self.model_name: str = model_name or self.top.get("model_path") or ""
        self.stages: dict[str, Section] = {name: self.top["stages"][name] for name in pipeline.stages}
        self.engine_stage = self.stages[self.model.engine]
        self.factory: Section = self.engine_stage["factory"]
        # The engine block replaces the factory's own way of passing the same arguments.
        self.engine = self.engine_stage.section("engine")
        passed = self.factory.get("server_args_overrides")
        self.passed_is_replaced = any(v is not None for key, v in self.engine.items() if key != "kv_cache_bytes")
        if isinstance(passed, Section) and not self.passed_is_replaced:
            self.engine = self.engine.under(passed)

    def wrote(self, stage: str, *path: str) -> bool:
        """Whether the file itself sets this key. A default of the class does not count."""
        value: Any = self._written
        for key in "stages", stage, *path:
            value = value.get(key) if isinstance(value, dict) else None
        return value is not None

    def setting(self, key: str) -> Section:
        """Where an engine argument is set. Some factories take it too, and the engine block wins."""
        return self.engine if self.engine.get(key) is not None or key not in self.factory else self.factory

    @cached_property
    def weights_gib(self) -> float:
        return models.weights_gib(self.model, self.model_name)

    @property
    def streams(self) -> int:
        return valid(self.setting("max_running_requests"), "max_running_requests", COUNT, self.model.streams)

    @property
    def frame_cap(self) -> int | None:
        """None if the file cannot limit the length of speech."""
        if self.model.cap_key is None:
            return None
        default = self.pipeline.stages[self.model.engine].defaults["factory"].get(self.model.cap_key)
        return valid(self.factory, self.model.cap_key, COUNT, default or self.model.request_frames)

    @cached_property
    def processes(self) -> dict[str, list[str]]:
        """The stages of each process."""
        members: dict[str, list[str]] = {}
        for name, stage in self.stages.items():
            members.setdefault(stage["process"] or name, []).append(name)
        return members

    def replicas(self, process: str) -> Section:
        return self.top.section("processes").section(process)

    def devices(self, stage: str) -> list[int]:
        """The devices in the stage's own `gpu` key."""
        gpu = self.stages[stage]["gpu"]
        return [] if gpu is None else gpu if isinstance(gpu, list) else [gpu]

    @cached_property
    def by_device(self) -> dict[int, list[Instance]]:
        """The instances on each device, in the order in which they load."""
        found: dict[int, list[Instance]] = {}
        for name, stage in self.stages.items():
            process, own = stage["process"] or name, self.devices(name)
            for index, device in enumerate(own and (self.replicas(process).get("replica_devices") or own)):
                found.setdefault(device, []).append(Instance(name, f"{process}@{index}", device))
        return found


RULES: RuleSet[SglangConfig] = RuleSet()
