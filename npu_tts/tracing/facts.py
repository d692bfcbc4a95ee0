"""What a timing cannot be repeated without: the host, the versions, the device and how the engine was set up."""

import os
import platform
import re
import shutil
import subprocess
from typing import TYPE_CHECKING, Any

from npu_tts import __version__
from npu_tts.platform.releases import installed

if TYPE_CHECKING:
    from npu_tts.engine import Engine

Json = dict[str, Any]

ASCEND_CARD, DRY_RUN, UNKNOWN = "Ascend card", "dry run", "unknown"
STATUS_PATH = "/v1/npu-tts/status"  # where a server gives `of_engine`. Under /v1, vLLM's --api-key guards it
_EVIDENCE = {"npu": ASCEND_CARD, "cuda": "CUDA", "cpu": "CPU"}
_PACKAGES = ("torch", "torch-npu", "triton", "triton-ascend", "transformers", "vllm", "vllm-ascend", "vllm-omni")
_VARIABLES = (
    *("ASCEND_LAUNCH_BLOCKING", "ASCEND_RT_VISIBLE_DEVICES", "CPU_AFFINITY_CONF", "PYTORCH_NPU_ALLOC_CONF"),
    *("TASK_QUEUE_ENABLE", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"),
)


def _processor() -> str:
    """By lscpu, because /proc/cpuinfo has no name for the Arm processors of most Ascend hosts."""
    if shutil.which("lscpu"):
        listing = subprocess.run(["lscpu"], capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"}).stdout
        if found := re.search(r"^[ \t]*Model name:[ \t]*(\w.*)$", listing, re.MULTILINE):
            return found[1].strip()
    return platform.processor() or platform.machine()


def of_host() -> Json:
    return {
        "processor": _processor(),
        "cores": os.cpu_count(),
        "affinity": sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None,
        "load": os.getloadavg()[0],
        "system": platform.platform(),
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


def versions(*others: str) -> dict[str, str]:
    """Of those that are installed."""
    found = {name: version for name in (*_PACKAGES, *others) if (version := installed(name))}
    return {"npu-tts": __version__, "python": platform.python_version(), **found}


def of_engine(engine: "Engine") -> Json:
    import torch

    config, host, packages = engine.facts(), of_host(), versions()
    kind, dry = config["device"], config.pop("dry_run")
    if kind == "npu" and not dry:
        packages["cann"] = torch.get_device_module(kind).utils.get_cann_version()
    if kind == "cuda":
        packages["cuda"] = str(torch.version.cuda)
    return {
        "evidence": DRY_RUN if dry else _EVIDENCE[kind],
        "model": config.pop("model"),
        "chip": config.pop("chip") or host["processor"],
        "host": host,
        "versions": packages,
        "fast_paths": {key: config.pop(key) for key in ("operators", "graphs")},
        "config": config | {"max_length": engine.buckets.capacity, "threads": torch.get_num_threads()},
    }
