"""What the lint rules for vLLM-Omni share."""

from npu_tts.config.findings import RuleSet
from npu_tts.config.omni.effective import EffectiveConfig

rule: RuleSet[EffectiveConfig] = RuleSet()
LOADER = "vllm_omni/config/stage_config.py"


def issue_url(number: int, project: str = "vllm-omni") -> str:
    return f"https://github.com/vllm-project/{project}/issues/{number}"
