"""The options that a server takes from `hf_overrides`. A LoRA has two names there: ours, and the stock stage's."""

from collections.abc import Mapping
from typing import Any

from npu_tts.config.ports import Port
from npu_tts.config.stock_pipelines import RUNTIME_CONFIG, STARTUP_LORA
from npu_tts.options import HF_OVERRIDES, Kind

LORA = "lora"


def of(port: Port | None) -> dict[str, Kind]:
    """What our pipeline takes from `hf_overrides` for this port."""
    return HF_OVERRIDES | dict(port.options or {}) if port else HF_OVERRIDES


def runtime_config(overrides: Mapping[str, Any]) -> Any:
    """The mapping that holds the stock stage's own switches. It is empty if there is none."""
    runtime = overrides.get(RUNTIME_CONFIG)
    return runtime if isinstance(runtime, dict) else {}


def lora_in(overrides: Mapping[str, Any]) -> Any:
    """The path of the LoRA adapter, under either of its names."""
    return overrides.get(LORA) or runtime_config(overrides).get(STARTUP_LORA)


def for_ours(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Give the LoRA our name, and remove the keys whose value is null."""
    renamed = {**overrides, LORA: lora_in(overrides), RUNTIME_CONFIG: None}
    return {key: value for key, value in renamed.items() if value is not None}


def for_stock(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Give the LoRA the name that the stock stage reads."""
    others = {key: value for key, value in overrides.items() if key != LORA}
    if not (lora := lora_in(overrides)):
        return others
    return others | {RUNTIME_CONFIG: runtime_config(overrides) | {STARTUP_LORA: lora}}
