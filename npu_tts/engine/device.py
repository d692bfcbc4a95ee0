"""Picks the device and dtype, and sets torch-npu up for graphs."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch

from npu_tts.errors import InputError
from npu_tts.ops import Target
from npu_tts.ops.contract import TRITON
from npu_tts.ops.policy import FastPathPolicy
from npu_tts.ops.triton.runners import StandIn, Triton, installed
from npu_tts.options import Options, switched_off
from npu_tts.platform import host
from npu_tts.platform.chips import family_of
from npu_tts.platform.host import has_card

_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "half": "float16", "float": "float32"}
_DTYPES = {"cpu": ("float32", "bfloat16", "float16"), "cuda": ("bfloat16", "float16", "float32")}


def _count(kind: str) -> int:
    if kind == "npu":
        if importlib.util.find_spec("torch_npu") is None:
            return 0
        import torch_npu  # noqa: F401
    return torch.get_device_module(kind).device_count()


def _device(name: str | None) -> torch.device:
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
    """Returns what runs our Triton kernels, or the reason why nothing does."""
    if not wanted:
        return f"Triton is {switched_off('triton')}"
    if hardware not in TRITON:
        return f"no Triton on {hardware}"
    if place.type == "npu" and host.triton_launcher:
        return StandIn(host.triton_launcher)
    if isinstance(found := installed(place), str):
        policy.fallbacks.append(found)
    return found


def _hardware(place: torch.device) -> tuple[str, tuple[str, ...]]:
    """The chip family, "cuda" or "cpu", with its dtypes. The first of them is the default."""
    if place.type != "npu":
        return place.type, _DTYPES[place.type]
    npu = torch.get_device_module("npu")
    npu.set_device(place)
    # Either flag sends convolutions down torch-npu's legacy path, which a capture refuses. Both are process-wide.
    npu.set_compile_mode(jit_compile=False)
    npu.config.allow_internal_format = False
    family = family_of(npu.get_device_name(place))
    return family.name, family.dtypes


def with_defaults(options: Options) -> Options:
    """Checks the device and the dtype, and fills them in where they were left out."""
    place = _device(options.device)
    if options.nz and place.type != "npu":
        raise InputError(f"NZ is a weight layout of Ascend, and the device is {place.type}. Leave that option out.")
    hardware, dtypes = _hardware(place)
    dtype = dtypes[0] if options.dtype in (None, "auto") else _DTYPE_ALIASES.get(str(options.dtype), options.dtype)
    if dtype not in dtypes:
        raise InputError(f"{hardware} cannot run the dtype {dtype}. Use one of: {', '.join(dtypes)}.")
    return replace(options, device=str(place), dtype=dtype)


def open_target(options: Options, policy: FastPathPolicy | None = None) -> Target:
    options, policy = with_defaults(options), policy or FastPathPolicy()
    place, dtype = torch.device(str(options.device)), getattr(torch, str(options.dtype))
    hardware, _ = _hardware(place)
    if place.type == "npu" and options.fused:
        chip = torch.get_device_module("npu").get_device_name(place)
        if family_of(chip).plain:
            policy.fallbacks.append(f"npu-tts has no fast path for the chip {chip}")
    runner = triton_runner(place, hardware, options.triton and options.fused, policy)
    return Target(place, dtype, hardware, options.fused, [], runner, options.int8, options.nz, policy)


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    """Inference mode and the current device hold for one thread only, and any thread may call an engine."""
    selected = nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device)
    with torch.inference_mode(), selected:
        yield
