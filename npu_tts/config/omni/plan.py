"""Plans the size of a deployment: how many slots fit on which devices."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from npu_tts.config.models import Model
from npu_tts.config.omni import memory, schema
from npu_tts.config.omni.memory import MemoryNeed
from npu_tts.config.resolution import PROFILES, Choice
from npu_tts.errors import InputError
from npu_tts.platform.hardware import Hardware, parse_devices

LENGTH = 4096


@dataclass(frozen=True)
class Overrides:
    """What the user has chosen. The resolver chooses the rest."""

    profile: str = "latency"
    devices: tuple[int, ...] = (0,)
    slots: int | None = None
    length: int = LENGTH
    dtype: str | None = None
    stock: bool = False  # use the stock stages, whatever the profile
    explicit_profile: bool = False  # the user named the profile, so one of upstream's files cannot select another
    ours: bool = False  # use our pipeline, whatever the profile. The safe profile then means our plain path

    @property
    def names_profile(self) -> bool:
        return self.explicit_profile or self.profile != Overrides.profile

    @classmethod
    def of_environment(cls) -> "Overrides":
        """A server takes these from environment variables, because `vllm serve` has no flags of ours."""
        profile = os.environ.get("NPU_TTS_PROFILE")
        if profile and profile not in PROFILES:
            raise InputError(f"NPU_TTS_PROFILE is {profile}. Use one of: {', '.join(PROFILES)}.")
        devices = parse_devices(os.environ.get("NPU_TTS_DEVICES") or "0")
        return cls(profile or cls.profile, devices, explicit_profile=bool(profile))


@dataclass(frozen=True)
class Plan:
    model: Model
    hardware: Hardware
    release: int
    overrides: Overrides

    def devices(self, stage: int) -> tuple[int, ...]:
        """On a release without replicas, the first two stages each get their own device, if there are two."""
        devices = self.overrides.devices
        return devices if self.release in schema.REPLICAS else devices[:2][-1:] if stage else devices[:1]

    def sizes(self, most: int, why: str, needs: Callable[[int], list[MemoryNeed]]) -> list[dict[str, Any]]:
        """Return each stage's devices, slots and share of memory. The slots are halved until they fit."""
        slots = self.overrides.slots or most
        while not self.overrides.slots and (device := self._too_full(needs(slots))) is not None:
            if slots == 1:
                total = sum(need.total for need in needs(1))
                raise InputError(
                    f"{self.model.name} needs {total:.1f} GiB for one stream, and a tenth of the card as headroom. "
                    f"Device {device} has {self.hardware.free(device):.1f} of {self.hardware.total_gib:.0f} GiB free. "
                    "Free some memory, or choose another device. `npu-tts doctor` lists the processes that hold it."
                )
            slots, why = slots // 2, f"The usual {most} slots do not fit in the free memory."
        reason = "You chose this value." if self.overrides.slots else why
        return [self._stage(number, Choice(slots, reason), need) for number, need in enumerate(needs(slots))]

    def _too_full(self, needs: list[MemoryNeed]) -> int | None:
        for device in self.overrides.devices:
            shares = [need.share(self.hardware) for stage, need in enumerate(needs) if device in self.devices(stage)]
            if shares and sum(shares) > memory.room(self.hardware, device):
                return device
        return None

    def _stage(self, number: int, slots: Choice, need: MemoryNeed) -> dict[str, Any]:
        devices = self.devices(number)
        free = min(map(self.hardware.free, devices))
        stage: dict[str, Any] = {"stage_id": number, "devices": ",".join(map(str, devices))}
        if len(devices) > 1:
            stage["num_replicas"] = Choice(
                len(devices), "Each device runs one. vLLM-Omni shares the requests among them."
            )
        reason = f"The stage needs {need}. A device has {free:.1f} of {self.hardware.total_gib:.0f} GiB free."
        return stage | {
            "max_num_seqs": slots,
            "gpu_memory_utilization": Choice(min(need.share(self.hardware), 1), reason),
        }

    def length(self) -> Choice:
        seconds = self.overrides.length / self.model.frame_rate
        return Choice(
            self.overrides.length, f"The prompt and the speech share these positions: {seconds:.0f} s at most."
        )
