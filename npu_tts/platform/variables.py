"""Environment variables that break graphs or drop the plugin."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Trap:
    name: str
    springs: Callable[[str], bool]
    fatal: bool
    consequence: str
    fix: str
    about_graphs: bool = False


def is_on(value: str) -> bool:
    return value.strip().lower() not in ("", "0", "false", "no", "off")


def _lacks(name: str) -> Callable[[str], bool]:
    return lambda value: name not in value.split(",")


# The first three: torch-npu's NPUGraph.cpp, and vllm-ascend's platform.py.
TRAPS = (
    Trap("TASK_QUEUE_ENABLE", "2".__eq__, True, "torch-npu cannot capture a graph", "Set it to 1, or unset it.", True),
    Trap(
        "ASCEND_LAUNCH_BLOCKING",
        "1".__eq__,
        True,
        "each operator blocks, and vllm-ascend refuses graphs",
        "Unset it.",
        True,
    ),
    Trap(
        "PYTORCH_NPU_ALLOC_CONF",
        lambda value: bool(re.search(r"pin_memory_expandable_segments\s*:\s*True", value)),
        True,
        "torch-npu cannot capture a graph",
        "Take pin_memory_expandable_segments out of it.",
        True,
    ),
    Trap("VLLM_PLUGINS", _lacks("npu_tts"), False, "vLLM drops the npu-tts plugin", "Add npu_tts to it, or unset it."),
    Trap("VLLM_PLUGINS", _lacks("ascend"), True, "vLLM drops vllm-ascend", "Add vllm-ascend's plugins, or unset it."),
    Trap("NPU_TTS_DISABLE", is_on, False, "the npu-tts plugin is switched off", "Unset it."),
    Trap("VLLM_USE_V2_MODEL_RUNNER", is_on, True, "vLLM-Omni has no v2 runner on an NPU", "Unset it."),
    Trap("CUDA_VISIBLE_DEVICES", bool, False, "it hides no Ascend card", "Use ASCEND_RT_VISIBLE_DEVICES."),
)


def sprung(environment: Mapping[str, object]) -> Iterator[Trap]:
    return (trap for trap in TRAPS if trap.name in environment and trap.springs(str(environment[trap.name])))
