"""Settings that are given beside a config file: on the command line, or as arguments of `Omni`."""

import json
import re
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any

from npu_tts.config.document import Place, Section
from npu_tts.config.omni import schema

COMMAND_LINE = Place("the command line")
FILE_KEYS = "deploy_config", "stage_configs_path"  # the arguments that name a config file
DRAIN_SECONDS = 30  # the default of --shutdown-timeout: how long running requests may go on after a signal
# These flags are written into the served file. Upstream would drop them, or replace the file's whole mapping by them.
WRITTEN = "hf_overrides", "default_sampling_params", "env", "trust_remote_code"
_LINTED = (schema.STAGE_KEYS & schema.TYPES.keys()) - {"model_arch"}
_LINTED |= {"async_chunk", "quantization_config", "worker_cls"}
# The flags that are known to be meant for the engine. In the server, the installed release adds its own.
_ENGINE_FLAGS = schema.STAGE_KEYS - {"model"} | {"enable_lora", "lora_modules", "lora_path", "default_sampling_params"}


@dataclass(frozen=True)
class Flags:
    every_stage: dict[str, Any] = field(default_factory=dict)
    by_stage: dict[int, dict[str, Any]] = field(default_factory=dict)
    others: dict[str, Any] = field(default_factory=dict)  # other engine flags, which only our pipeline checks

    @classmethod
    def among(cls, settings: Mapping[str, Any], engine_flags: Set[str] = frozenset()) -> "Flags":
        """Pick the server's arguments that the lint rules check."""
        by_stage: dict[int, dict[str, Any]] = {}
        overrides = settings.get("stage_overrides") or {}
        with suppress(ValueError, TypeError, AttributeError):  # upstream says what is wrong with them
            parsed = json.loads(overrides) if isinstance(overrides, str) else overrides
            by_stage = {int(stage_id): dict(values) for stage_id, values in parsed.items()}
        for key, value in settings.items():
            if value is not None and (match := re.fullmatch(r"stage_(\d+)_(.+)", key)):
                by_stage.setdefault(int(match[1]), {}).setdefault(match[2], value)
        linted = {key: _plain(value) for key, value in settings.items() if key in _LINTED and not callable(value)}
        linted = {key: value for key, value in linted.items() if value is not None and value != {}}
        others = (_ENGINE_FLAGS | engine_flags) - linted.keys() - {"hf_overrides"}
        return cls(linted, by_stage, {key: v for key, v in settings.items() if key in others and v is not None})

    def with_overrides(self, more: dict[str, Any]) -> "Flags":
        overrides = self.every_stage.get("hf_overrides", {}) | more
        return replace(self, every_stage=self.every_stage | {"hf_overrides": overrides})

    def of(self, stage_id: int) -> Section:
        every, own = (Section.of(each, COMMAND_LINE) for each in (self.every_stage, self.by_stage.get(stage_id, {})))
        return every.under(own, deep=WRITTEN)


def without_written(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments to change after the served file has taken over those in WRITTEN. None removes an argument."""
    mappings = (key for key, value in settings.items() if isinstance(value, dict))
    changes: dict[str, Any] = {key: None for key in mappings if re.fullmatch(r"(stage_\d+_)?hf_overrides", key)}
    if given := settings.get("stage_overrides"):
        with suppress(ValueError, TypeError, AttributeError):  # upstream says what is wrong with them
            stages = json.loads(given) if isinstance(given, str) else given
            left = {n: {key: value for key, value in own.items() if key not in WRITTEN} for n, own in stages.items()}
            changes["stage_overrides"] = json.dumps(left) if isinstance(given, str) else left
    return changes


def _plain(value: Any) -> Any:
    """vLLM parses --compilation-config into an object, and Python may pass a torch dtype."""
    if not is_dataclass(value):
        return value if isinstance(value, str | int | float | dict | None) else str(value).removeprefix("torch.")
    graphs = {key: getattr(value, key, None) for key in ("cudagraph_mode", "cudagraph_capture_sizes")}
    return {key: getattr(item, "name", item) for key, item in graphs.items() if item is not None}
