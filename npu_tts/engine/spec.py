"""Everything that is needed to build an engine. It can be pickled, so the self-check's process builds the same one."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path

from npu_tts.engine.engine import Engine
from npu_tts.errors import InputError
from npu_tts.ops import Target
from npu_tts.ops.policy import graph_path
from npu_tts.options import Options


@dataclass(frozen=True)
class EngineSpec:
    family: str  # a `Family`, as "module:name"
    folder: Path
    options: Options

    def build(self, target: Target) -> Engine:
        engine = Engine(pkgutil.resolve_name(self.family), self.folder, target, self.options)
        known = [graph_path(grant.name) for grant in engine.pool.grants]
        for path in target.policy.barred:
            if path.startswith(graph_path("")) and path not in known:
                raise InputError(f"This model has no {path} to switch off. It has: {', '.join(known)}.")
        return engine
