"""What an estimate is asked for."""

from dataclasses import dataclass, field
from typing import Any

from npu_tts.bench.sweep import SweepSettings


@dataclass(frozen=True)
class EstimateSpec:
    model: str
    chip: str
    options: dict[str, Any] = field(default_factory=dict)  # the keywords of `load`
    limits: SweepSettings = field(default_factory=SweepSettings)  # with `concurrency`, there is no search
    streams: int = 1  # the load that the answer describes
    # The length of each sentence in seconds, to copy the loads of a benchmark: its clients all begin at one moment.
    sentences: tuple[float, ...] = ()
