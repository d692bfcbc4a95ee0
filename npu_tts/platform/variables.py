"""Environment variables that break graphs or disable the plugin, and the one that the supervisor gives a server."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

READY_FILE_VARIABLE = "NPU_TTS_READY_FILE"  # names a file that exists once the server has passed its canaries


@dataclass(frozen=True)
class HarmfulVariable:
    name: str
    is_harmful: Callable[[str], bool]
    fatal: bool
    consequence: str
    fix: str
    about_graphs: bool = False


def is_on(value: str) -> bool:
    return value.strip().lower() not in ("", "0", "false", "no", "off")


def _lacks(name: str) -> Callable[[str], bool]:
    return lambda value: name not in value.split(",")


def _pins_segments(value: str) -> bool:
    return bool(re.search(r"pin_memory_expandable_segments\s*:\s*True", value))


_NO_CAPTURE, _UNSET = "torch-npu cannot capture a graph", "Unset it."
# The first three rows come from torch-npu's NPUGraph.cpp and vllm-ascend's platform.py.
_ROWS = (
    ("TASK_QUEUE_ENABLE", "2".__eq__, True, _NO_CAPTURE, "Set it to 1, or unset it.", True),
    ("ASCEND_LAUNCH_BLOCKING", "1".__eq__, True, "each operator blocks, and vllm-ascend refuses graphs", _UNSET, True),
    ("PYTORCH_NPU_ALLOC_CONF", _pins_segments, True, _NO_CAPTURE, "Remove pin_memory_expandable_segments.", True),
    ("VLLM_PLUGINS", _lacks("npu_tts"), False, "vLLM skips the npu-tts plugin", "Add npu_tts to it, or unset it."),
    ("VLLM_PLUGINS", _lacks("ascend"), True, "vLLM skips vllm-ascend", "Add vllm-ascend's plugins, or unset it."),
    ("NPU_TTS_DISABLE", is_on, False, "the npu-tts plugin is switched off", _UNSET),
    ("VLLM_USE_V2_MODEL_RUNNER", is_on, True, "vLLM-Omni has no v2 runner on an NPU", _UNSET),
    ("CUDA_VISIBLE_DEVICES", bool, False, "no Ascend card is hidden", "Use ASCEND_RT_VISIBLE_DEVICES."),
)


def harmful_in(environment: Mapping[str, object]) -> list[HarmfulVariable]:
    known = (HarmfulVariable(*row) for row in _ROWS)
    return [each for each in known if each.name in environment and each.is_harmful(str(environment[each.name]))]
