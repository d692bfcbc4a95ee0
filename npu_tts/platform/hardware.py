"""The chip and the memory for which a config is made or checked."""

import os
import re
from dataclasses import dataclass, replace

from npu_tts.errors import InputError, NpuTtsError
from npu_tts.platform import chips, smi
from npu_tts.platform.host import in_dry_run

MAX_DEVICES = 64


@dataclass(frozen=True)
class Hardware:
    chip: chips.Chip
    total_gib: float  # of one device
    free_gib: tuple[float, ...] = ()  # by device. If the host was not asked it is empty, and any device is idle
    idle_gib: float | None = None  # the free memory of such a device, if that is less than the total
    simulated: bool = False  # by the dry run

    def free(self, device: int) -> float:
        if device < len(self.free_gib):
            return self.free_gib[device]
        return self.total_gib if self.idle_gib is None else self.idle_gib

    def with_free(self, gib: float) -> "Hardware":
        """The same hardware, with this much free on each device."""
        if gib > self.total_gib and not self.chip.family.smallest_gib:
            raise InputError(f"A {self.chip.name} has {self.total_gib:g} GiB, so {gib:g} GiB cannot be free.")
        return replace(self, total_gib=max(gib, self.total_gib), free_gib=(gib,) * len(self.free_gib), idle_gib=gib)


def named(name: str) -> Hardware:
    """Idle cards of this chip."""
    chip = chips.any_chip(name)
    return Hardware(chip, chip.family.smallest_gib or chip.memory_gib)


def detect() -> Hardware | None:
    """The cards that this process would see, or None if there are none."""
    if in_dry_run():
        return replace(named(os.environ["NPU_TTS_DRY_RUN_SOC"]), simulated=True)
    cards = visible(smi.parse(smi.ask() or ""))
    if not cards:
        return None
    total = min(card.total_gib for card in cards)
    return Hardware(chips.reported(cards[0].name), total, tuple(card.free_gib for card in cards))


def visible(cards: list[smi.Card]) -> list[smi.Card]:
    """The visible cards, by device number. Those count from 0, whatever numbers npu-smi gives the boards."""
    chosen = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if not chosen or not cards:
        return cards
    numbers = [part.strip() for part in chosen.split(",")]
    if not all(number.isdecimal() and int(number) < len(cards) for number in numbers):
        raise NpuTtsError(f"ASCEND_RT_VISIBLE_DEVICES is {chosen}, and the devices here are 0 to {len(cards) - 1}.")
    return [cards[int(number)] for number in numbers]


def parse_devices(text: str) -> tuple[int, ...]:
    """Parses numbers and ranges, such as `0-3,6`."""
    devices: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or span[-1] >= MAX_DEVICES:
            raise InputError(f"{text!r} is not a list of devices below {MAX_DEVICES}. Write it like 0, 0-7 or 0,2,4-5.")
        devices += span
    if len(set(devices)) < len(devices):
        raise InputError(f"{text!r} names a device twice.")
    return tuple(devices)
