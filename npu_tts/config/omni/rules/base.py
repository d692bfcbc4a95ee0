"""What the lint rules for vLLM-Omni share."""

from npu_tts.config.findings import Findings, RuleSet, did_you_mean
from npu_tts.config.omni.case import Case

Faults = Findings
meant = did_you_mean
rule: RuleSet[Case] = RuleSet()
LOADER = "vllm_omni/config/stage_config.py"


def thread(number: int, project: str = "vllm-omni") -> str:
    return f"https://github.com/vllm-project/{project}/issues/{number}"
