"""Picks the device and dtype, and sets torch-npu up for graphs."""

import importlib.util

import torch

from npu_tts.errors import InputError
from npu_tts.ops import Target
from npu_tts.ops.contract import dtype_name
from npu_tts.platform.chips import family_of
from npu_tts.platform.host import has_card

_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "half": "float16", "float": "float32"}
_DTYPES = {"cpu": ("float32", "bfloat16", "float16"), "cuda": ("bfloat16", "float16", "float32")}  # the default first


def _count(kind: str) -> int:
    if kind == "npu":
        if importlib.util.find_spec("torch_npu") is None:
            return 0
        import torch_npu  # noqa: F401
    return torch.get_device_module(kind).device_count()


def _device(name: str | torch.device | None) -> torch.device:
    if name in (None, "auto"):
        name = next(kind for kind in ("npu", "cuda", "cpu") if _count(kind))
        if name != "npu" and has_card():
            raise InputError(
                "This host has an Ascend card that this process cannot see. Install torch-npu and source CANN's "
                f"set_env.sh, or ask for the device {name} by name."
            )
    kind, _, index = str(name).partition(":")
    if kind not in ("npu", "cuda", "cpu") or (index and not index.isdecimal()):
        raise InputError(f"Unknown device {str(name)!r}. Use npu, cuda or cpu, with an index if needed: npu:1.")
    if int(index or 0) >= _count(kind):
        advice = " It needs torch-npu and CANN's set_env.sh; with no card, use `npu-tts dry-run`."
        raise InputError(f"This process cannot see the device {name}.{advice if kind == 'npu' else ''}")
    if kind == "cpu":
        return torch.device(kind)
    return torch.device(kind, int(index) if index else torch.get_device_module(kind).current_device())


def open_target(device: str | torch.device | None, dtype: str | torch.dtype | None, fused: bool) -> Target:
    """With no device, the first of npu, cuda and cpu that is there. With no dtype, the usual one for it."""
    place = _device(device)
    if place.type == "npu":
        npu = torch.get_device_module("npu")
        npu.set_device(place)
        # Either flag sends convolutions down torch-npu's legacy path, which a capture refuses. Both are process-wide.
        npu.set_compile_mode(jit_compile=False)
        npu.config.allow_internal_format = False
        family = family_of(npu.get_device_name(place))
        hardware, dtypes = family.name, family.dtypes
    else:
        hardware, dtypes = place.type, _DTYPES[place.type]

    name = dtype_name(dtype) if isinstance(dtype, torch.dtype) else dtype or "auto"
    name = dtypes[0] if name == "auto" else _DTYPE_ALIASES.get(name, name)
    if name not in dtypes:
        raise InputError(f"{hardware} cannot run the dtype {name}. Use one of: {', '.join(dtypes)}.")
    return Target(place, getattr(torch, name), hardware, fused)
