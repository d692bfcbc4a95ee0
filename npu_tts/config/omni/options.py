"""The engine's start-up options, which a server takes from `hf_overrides`, and the two names of a LoRA there."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from npu_tts.config.ports import Port
from npu_tts.config.stock_pipelines import RUNTIME_CONFIG, STARTUP_LORA

LORA = "lora"
ENGINE: dict[str, type | range] = {
    "chunk_frames": range(1, 33),
    **dict.fromkeys(("graphs", "stage_graphs", "fused", "triton", "int8", "nz"), bool),
}
_KINDS: dict[type, tuple[str, Any]] = {
    bool: ("true or false, without quotes", lambda value: value in (True, False)),
    int: ("a whole number", lambda value: type(value) is int),
    float: ("a number", lambda value: type(value) in (int, float)),
    Path: ("a path", lambda value: isinstance(value, str) and value.strip() and "\0" not in value),
}


def of(port: Port | None) -> dict[str, type | range]:
    return ENGINE | dict(port.options or {}) if port else ENGINE


def wanted(kind: type | range, value: Any) -> str | None:
    """What `value` would have to be, or None if it is that."""
    if isinstance(kind, range):
        return None if type(value) is int and value in kind else f"a whole number from {kind[0]} to {kind[-1]}"
    name, fits = _KINDS.get(kind, (f"a {kind.__name__}", lambda value: isinstance(value, kind)))
    return None if fits(value) else name


def runtime_config(overrides: Mapping[str, Any]) -> Any:
    """Stock's own switches, or an empty mapping."""
    runtime = overrides.get(RUNTIME_CONFIG)
    return runtime if isinstance(runtime, dict) else {}


def lora_in(overrides: Mapping[str, Any]) -> Any:
    """Under our name or under stock's."""
    return overrides.get(LORA) or runtime_config(overrides).get(STARTUP_LORA)


def for_ours(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A null is the same as silence."""
    renamed = {**overrides, LORA: lora_in(overrides), RUNTIME_CONFIG: None}
    return {key: value for key, value in renamed.items() if value is not None}


def for_stock(overrides: Mapping[str, Any]) -> dict[str, Any]:
    others = {key: value for key, value in overrides.items() if key != LORA}
    if not (lora := lora_in(overrides)):
        return others
    return others | {RUNTIME_CONFIG: runtime_config(overrides) | {STARTUP_LORA: lora}}
