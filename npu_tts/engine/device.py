"""Picks the device and dtype, and sets torch-npu up for graphs."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from npu_tts.errors import InputError
from npu_tts.ops import Target
from npu_tts.ops.contract import TRITON, dtype_name
from npu_tts.ops.policy import FastPathPolicy
from npu_tts.ops.triton.runners import StandIn, Triton, installed
from npu_tts.platform.chips import family_of
from npu_tts.platform.host import has_card, in_dry_run

TRITON_VARIABLE = "NPU_TTS_TRITON"
TRITON_OFF = "Triton is switched off"
TARGET_OPTIONS = ("fused", "triton", "int8", "nz")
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


def triton_runner(place: torch.device, hardware: str, wanted: bool, policy: FastPathPolicy) -> Triton | StandIn | str:
    """What runs our Triton kernels, or why nothing does."""
    setting = os.environ.get(TRITON_VARIABLE, "").strip() or "1"
    if setting not in ("0", "1"):
        raise InputError(f"{TRITON_VARIABLE} must be 0 or 1, not {setting!r}.")
    if not wanted or setting == "0":
        return TRITON_OFF + f" by {TRITON_VARIABLE}=0" * wanted
    if hardware not in TRITON:
        return f"no Triton on {hardware}"
    if place.type == "npu" and in_dry_run():
        from npu_tts.dryrun.shadow import launch_triton

        return StandIn(launch_triton)
    if isinstance(found := installed(place), str):
        policy.fallbacks.append(found)
    return found


def open_target(
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    fused: bool = True,
    triton: bool = True,
    int8: bool = False,
    nz: bool | None = None,
    policy: FastPathPolicy | None = None,
) -> Target:
    """With no device, the first of npu, cuda and cpu that is there. With no dtype, the usual one for it."""
    for option, value in zip(TARGET_OPTIONS, (fused, triton, int8, False if nz is None else nz), strict=True):
        if value not in (True, False):
            raise InputError(f"{option} must be true or false, not {value!r}.")
    place, policy = _device(device), policy or FastPathPolicy()
    if nz and place.type != "npu":
        raise InputError(f"NZ is a weight layout of Ascend, and the device is {place.type}. Leave that option out.")
    if place.type == "npu":
        npu = torch.get_device_module("npu")
        npu.set_device(place)
        # Either flag sends convolutions down torch-npu's legacy path, which a capture refuses. Both are process-wide.
        npu.set_compile_mode(jit_compile=False)
        npu.config.allow_internal_format = False
        family = family_of(npu.get_device_name(place))
        hardware, dtypes = family.name, family.dtypes
        if family.plain and fused:
            policy.fallbacks.append(f"npu-tts has no fast path for the chip {npu.get_device_name(place)}")
    else:
        hardware, dtypes = place.type, _DTYPES[place.type]

    name = dtype_name(dtype) if isinstance(dtype, torch.dtype) else dtype or "auto"
    name = dtypes[0] if name == "auto" else _DTYPE_ALIASES.get(name, name)
    if name not in dtypes:
        raise InputError(f"{hardware} cannot run the dtype {name}. Use one of: {', '.join(dtypes)}.")
    runner = triton_runner(place, hardware, triton and fused, policy)
    return Target(place, getattr(torch, name), hardware, fused, [], runner, int8, nz, policy)


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Inference mode and the current device hold for one thread only, and any thread may call an engine."""
    selected = nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device)
    with torch.inference_mode(), selected:
        yield
