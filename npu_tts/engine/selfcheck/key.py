"""The cache key: all that a verdict depends on. That leaves out the weights' values and the model's folder."""

import importlib
import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

import npu_tts
from npu_tts.config import ports
from npu_tts.engine.selfcheck.cache import digest
from npu_tts.engine.spec import EngineSpec
from npu_tts.graph import static_kernels
from npu_tts.platform import releases
from npu_tts.platform.host import FAULTS_VARIABLE, in_dry_run

_PACKAGES = ("torch", "torch-npu", "triton", "triton-ascend")
_OUR_CODE = ("ops", "layers", "graph", "models", "engine/selfcheck")
_CONFIGS = ("config.json", "*/config.json", "*/config.yaml", "*.onnx.json")
_VARIABLES = (
    *("TASK_QUEUE_ENABLE", "ASCEND_LAUNCH_BLOCKING", "PYTORCH_NPU_ALLOC_CONF", "TORCH_NPU_USE_COMPATIBLE_IMPL"),
    FAULTS_VARIABLE,
)


def _below_torch(device: torch.device) -> dict[str, Any]:
    if device.type != "npu":
        return {"cuda": torch.version.cuda}
    version = importlib.import_module("torch_npu.npu.utils").get_cann_version
    return {part.lower(): version(part) for part in ("CANN", "DRIVER")}


def _code_of(port: ports.Port) -> list[Path]:
    """The source files of a port, if this process has imported it."""
    file = getattr(sys.modules.get(port.family.partition(":")[0]), "__file__", None)
    return sorted(Path(file).parent.glob("*.py")) if file else []


def _configs_of(checkpoint: Path) -> list[Path]:
    if checkpoint.is_dir():
        return sorted(file for pattern in _CONFIGS for file in checkpoint.glob(pattern))
    return [file for file in [checkpoint.with_name(f"{checkpoint.name}.json")] if file.exists()]


def key_of(spec: EngineSpec) -> dict[str, Any]:
    device, package = torch.device(str(spec.options.device)), Path(npu_tts.__file__).parent
    code = sorted(file for part in _OUR_CODE for file in (package / part).rglob("*.py"))
    code += [file for port in ports.registered() for file in _code_of(port) if not file.is_relative_to(package)]
    settings = tree_map_only(torch.Tensor, lambda tensor: f"a tensor of {tuple(tensor.shape)}", spec.options.cache_key)
    return {
        "chip": torch.get_device_module(device).get_device_name(device),
        "dry_run": in_dry_run(),
        "versions": {
            "npu-tts": f"{npu_tts.__version__} {digest(b''.join(map(Path.read_bytes, code)))[:16]}",
            **{name: releases.installed(name) for name in _PACKAGES},
            **_below_torch(device),
        },
        "static_kernels": not static_kernels.obstacle(device),
        "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "model": digest(b"".join(map(Path.read_bytes, _configs_of(spec.folder))))[:16],
        "settings": settings,
    }
