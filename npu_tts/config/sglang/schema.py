"""The keys that sglang-omni's loader takes and how it reads their values (its config/schema.py and path.py)."""

import contextlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "off", "0"), False
)
_LARGEST = 2**63


@dataclass(frozen=True)
class Field:
    expects: str
    convert: Callable[[Any], Any]  # raises ValueError
    optional: bool = True

    def read(self, value: Any) -> Any:
        """The value that the server would hold. Raises ValueError for one that it refuses."""
        if value is not None and not (isinstance(value, str) and value.lower() == "none"):
            return self.convert(value)
        if not self.optional:
            raise ValueError(value)
        return None


def _checked(value: Any, holds: bool) -> Any:
    if not holds:
        raise ValueError(value)
    return value


def _scalar(value: Any) -> Any:
    """Quoted text counts as the number or truth value that it spells."""
    if not isinstance(value, str):
        return value
    for kind in int, float:
        with contextlib.suppress(ValueError):
            return kind(value)
    return {"true": True, "false": False}.get(value.lower(), value)


def _number(expects: str, holds: Callable[[float], bool], kinds: tuple[type, ...] = (int, float)) -> Field:
    def convert(value: Any) -> Any:
        value = _scalar(value)
        return _checked(value, type(value) in kinds and abs(value) < _LARGEST and math.isfinite(value) and holds(value))

    return Field(expects, convert)


def _whole(least: int) -> Field:
    return _number(f"a whole number from {least} up", lambda value: value >= least, (int,))


def _truth(value: Any) -> bool:
    value = _scalar(value)
    value = _TRUTH.get(value.lower()) if isinstance(value, str) else value
    return bool(_checked(value, value in (0, 1)))


def _size(value: Any) -> int:
    match = re.fullmatch(r"([0-9]{1,12})([KMGT])iB", value) if isinstance(value, str) else None
    return COUNT.convert(int(match[1]) << 10 * " KMGT".index(match[2]) if match else value)


def _list(item: Field, expects: str) -> Field:
    def convert(value: Any) -> list[Any]:
        if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
            value = value[1:-1].split(",")
        return [item.convert(entry) for entry in _checked(value, isinstance(value, list) and bool(value))]

    return Field(expects, convert)


def _device(value: Any) -> int | list[int]:
    return (_DEVICES if isinstance(value, list) or str(value).startswith("[") else _whole(0)).convert(value)


def _replica_devices(value: Any) -> list[int]:
    if isinstance(value, str) and not value.startswith("["):
        value = value.split(",")
    if isinstance(value, list):  # inside this list, sglang-omni reads true and false as 1 and 0
        value = [int(item) if isinstance(item, bool) else item for item in value]
    return _DEVICES.convert([value] if isinstance(value, int) else value)


def _choice(*words: str) -> Field:
    expects = "one of " + ", ".join(f'"{word}"' for word in words) + " (in quotes: a bare on or off is a boolean)"
    return Field(expects, lambda value: _checked(value, value in words), optional=False)


def required(field: Field) -> Field:
    return replace(field, optional=False)


FREE = Field("any value", _scalar)
COUNT = _whole(1)
COUNTS = _list(COUNT, "a list of whole numbers from 1 up")
FLAG = Field("true or false", _truth)
TEXT = Field("text (put it in quotes)", lambda value: _checked(value, isinstance(value, str)))
SHARE = _number("a number above 0 and below 1", lambda value: 0 < value < 1)
AMOUNT = _number("a number from 0 up", lambda value: value >= 0)
_NAME = Field("a name", lambda value: _checked(value, isinstance(value, str) and bool(value.strip())).strip())
_POSITIVE = _number("a number above 0", lambda value: value > 0)
_FRACTION = _number("a number above 0, and 1 at most", lambda value: 0 < value <= 1)
_INTEGER = _number("a whole number", lambda value: True, (int,))
_SIZE = Field("a number of bytes, or a size such as 6GiB", _size)
_DEVICES = _list(_whole(0), "a list of device numbers")
_LIST = Field("a list", lambda value: _checked(value, isinstance(value, list)), optional=False)

# A group is a dict of fields and groups. ANY stands for every key that it does not name.
Group = dict[str, Any]
ANY = "*"


def _each(field: Field, keys: str) -> Group:
    return dict.fromkeys(keys.split(), field)


ENGINE: Group = {
    "mem_fraction_static": SHARE,
    **_each(COUNT, "max_running_requests max_total_tokens cuda_graph_max_bs torch_compile_max_bs"),
    **_each(FLAG, "disable_cuda_graph enable_torch_compile disable_custom_all_reduce"),
    "cpu_offload_gb": _whole(0),
    "quantization": _NAME,
    "kv_cache_bytes": _SIZE,
    ANY: FREE,
}
FACTORY: Group = {
    **_each(TEXT, "device dtype"),
    **_each(COUNT, "max_seq_len max_new_tokens context_length max_concurrency max_batch_size partial_start_min_chunks"),
    **_each(COUNT, "async_decode_min_batch_size request_build_max_workers request_build_max_pending"),
    **_each(_POSITIVE, "video_fps prefill_coalesce_wait_ms"),
    **_each(FLAG, "enable_async_decode enable_partial_start prefill_coalesce_when_idle"),
    **_each(FLAG, "prefill_coalesce_requires_pending_builds prefill_coalesce_after_builds_during_decode"),
    "max_batch_wait_ms": AMOUNT,
    "prefill_coalesce_requests": _whole(0),
    "encoder_mem_reserve": _number("a number from 0 up to below 1", lambda value: 0 <= value < 1),
    ANY: FREE,
}
STAGE: Group = {
    "gpu": Field("a device number, or a list of them", _device),
    "tp_size": required(COUNT),
    "process": _NAME,
    "runtime_gpu_ids": _DEVICES,
    "gpu_memory_fraction": _FRACTION,
    "total_reserve_bytes": _SIZE,
    **_each(required(FLAG), "allow_child_processes enforce_total_reserve can_accept_stream_before_payload"),
    "disable_direct_cuda_ipc_payload": required(FLAG),
    "factory": FACTORY,
    "env": {ANY: required(TEXT)},
    "comm": {
        **_each(required(_INTEGER), "slot_size_mb credits cuda_ipc_slot_size_kb"),
        **_each(required(TEXT), "mooncake_protocol mooncake_device_name"),
        "cuda_ipc_pool_size_mb": _INTEGER,
        "mooncake_hostname": TEXT,
    },
    "http_routes": _LIST,
}
TOP: Group = {
    "model_path": required(_NAME),
    **_each(TEXT, "name placement_policy terminal_stages_fn"),
    "stream_delivery": {"max_total_backlog_bytes": COUNT},
    "processes": {
        ANY: {"num_replicas": required(COUNT), "replica_devices": Field(_DEVICES.expects, _replica_devices)},
    },
    "env_defaults": {ANY: required(TEXT)},
    "mps": _choice("off", "on", "auto"),
    "weight_share": _choice("off", "on"),
    "placement": {
        "max_total_gpu_memory_fraction_per_gpu": required(_FRACTION),
        "require_memory_fraction_for_colocation": required(FLAG),
    },
    "endpoints": {"base_path": required(TEXT)},
    "session_nodes": {ANY: _each(_LIST, "stages inputs")},
    "session_publish": {ANY: _LIST},
    "max_output_lead_ms": required(_POSITIVE),
    "services": _LIST,
}
NULLABLE_GROUPS = ("engine", "comm")
NO_GROUP = Field("keys and values, or null", lambda value: _checked(value, False))
# The model's class decides these, and a file may not set them.
WIRING = ("name", "factory_path", "next", "terminal", "route_fn", "stream_to", "stream_done_to_fn", "wait_for")
WIRING_HOOKS = ("wait_for_fn", "merge_fn", "project_payload", "entry_stage")
REMOVED = {
    "stage_overrides": "Write its settings under stages.NAME.",
    "runtime_overrides": "Write its settings under stages.NAME.engine or stages.NAME.factory.",
    "factory_args": "Write its settings under factory or engine.",
    "runtime": "Use the stage's gpu_memory_fraction, engine and factory.",
    "runtime_arg_map": "Remove it.",
}
