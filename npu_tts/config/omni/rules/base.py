"""What the rules share."""

from collections.abc import Iterator

from npu_tts.config.findings import Fault, RuleSet
from npu_tts.config.omni.case import Case
from npu_tts.platform.releases import KNOWN

Faults = Iterator[Fault]
rule: RuleSet[Case] = RuleSet(KNOWN)
LOADER = "vllm_omni/config/stage_config.py"


def thread(number: int, project: str = "vllm-omni") -> str:
    return f"https://github.com/vllm-project/{project}/issues/{number}"
