"""What the rules share."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any

from npu_tts.config.findings import Fault, RuleSet
from npu_tts.config.omni.case import Case
from npu_tts.platform.releases import KNOWN

Faults = Iterator[Fault]
rule: RuleSet[Case] = RuleSet(KNOWN)
LOADER = "vllm_omni/config/stage_config.py"


def meant(key: Any, known: Iterable[str], otherwise: str = "Remove it.") -> str:
    close = get_close_matches(str(key).lower(), sorted(known), 1, 0.7)
    return f"Did you mean {close[0]}?" if close else otherwise


def thread(number: int, project: str = "vllm-omni") -> str:
    return f"https://github.com/vllm-project/{project}/issues/{number}"
