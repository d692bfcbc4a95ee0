"""All that it takes to build an engine, in a form that can cross to another process."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from npu_tts.engine.device import TRITON_OFF, open_target
from npu_tts.errors import InputError
from npu_tts.graph import GraphPool
from npu_tts.ops import Target
from npu_tts.ops.contract import dtype_name
from npu_tts.ops.policy import GRAPHS, FastPathPolicy, graph_path


class Built(Protocol):
    pool: GraphPool
    cold_start: dict[str, float]


E = TypeVar("E", bound=Built)


@dataclass(frozen=True)
class EngineSpec(Generic[E]):
    build: Callable[..., E]  # a class, given the folder, a target and the settings
    folder: Path
    device: str
    dtype: str
    forms: dict[str, Any]  # the other arguments of `open_target`
    settings: dict[str, Any]  # the other arguments of `build`

    @classmethod
    def of(
        cls, build: Callable[..., E], folder: Path, target: Target, settings: dict[str, Any], off: frozenset[str]
    ) -> "EngineSpec[E]":
        forms = {"fused": target.fused, "triton": target.triton != TRITON_OFF, "int8": target.int8, "nz": target.nz}
        forms |= dict.fromkeys(off.intersection(forms), False)
        graphs = bool(settings.get("graphs", True)) and GRAPHS not in off
        return cls(build, folder, str(target.device), dtype_name(target.dtype), forms, settings | {"graphs": graphs})

    def target(self, policy: FastPathPolicy) -> Target:
        return open_target(self.device, self.dtype, **self.forms, policy=policy)

    def engine(self, target: Target) -> E:
        engine = self.build(self.folder, target, **self.settings)
        known = [graph_path(grant.name) for grant in engine.pool.grants]
        for path in target.policy.barred:
            if path.startswith(graph_path("")) and path not in known:
                raise InputError(f"This model has no {path} to switch off. It has: {', '.join(known)}.")
        return engine
