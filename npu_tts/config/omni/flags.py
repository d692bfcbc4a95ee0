"""Settings that are given beside a config file: on the command line, or as arguments of `Omni`."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from npu_tts.config.document import Place, Section
from npu_tts.config.omni import schema

COMMAND_LINE = Place("the command line")
FILE_KEYS = "deploy_config", "stage_configs_path"  # the arguments that name a config file
_JUDGED = (schema.STAGE_KEYS & schema.TYPES.keys()) - {"trust_remote_code", "model_arch"}
_JUDGED |= {"async_chunk", "quantization_config", "worker_cls"}


@dataclass(frozen=True)
class Flags:
    every_stage: dict[str, Any] = field(default_factory=dict)
    by_stage: dict[int, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def among(cls, settings: Mapping[str, Any]) -> "Flags":
        """Those of a server's arguments that a rule may judge."""
        by_stage: dict[int, dict[str, Any]] = {}
        overrides = settings.get("stage_overrides") or {}
        with suppress(ValueError, TypeError, AttributeError):  # upstream says what is wrong with them
            parsed = json.loads(overrides) if isinstance(overrides, str) else overrides
            by_stage = {int(stage_id): dict(values) for stage_id, values in parsed.items()}
        for key, value in settings.items():
            if value is not None and (match := re.fullmatch(r"stage_(\d+)_(.+)", key)):
                by_stage.setdefault(int(match[1]), {}).setdefault(match[2], value)
        judged = {key: _plain(value) for key, value in settings.items() if key in _JUDGED and not callable(value)}
        return cls({key: value for key, value in judged.items() if value is not None and value != {}}, by_stage)

    def of(self, stage_id: int) -> Section:
        return Section.of(self.every_stage | self.by_stage.get(stage_id, {}), COMMAND_LINE)


def _plain(value: Any) -> Any:
    """vLLM parses --compilation-config into an object, and Python may pass a torch dtype."""
    if not is_dataclass(value):
        return value if isinstance(value, str | int | float | dict | None) else str(value).removeprefix("torch.")
    graphs = {key: getattr(value, key, None) for key in ("cudagraph_mode", "cudagraph_capture_sizes")}
    return {key: getattr(item, "name", item) for key, item in graphs.items() if item is not None}
