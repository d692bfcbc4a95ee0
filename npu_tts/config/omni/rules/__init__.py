"""The lint rules for vLLM-Omni's configs, a file for each kind of fault. Importing a file adds its rules."""

from npu_tts.config.findings import Finding
from npu_tts.config.omni.case import Case
from npu_tts.config.omni.rules import capacity, graphs, ignored, our_pipeline, precision, speech, structure
from npu_tts.config.omni.rules.base import rule as RULES

__all__ = ["RULES", "capacity", "graphs", "ignored", "judge", "our_pipeline", "precision", "speech", "structure"]


def judge(case: Case) -> list[Finding]:
    """A value that is mistyped or interpolated gets that one finding, not those that its absence would."""
    unread = {key for _, key in (*case.mistyped, *case.interpolated)}
    findings = RULES.run(case, case.release)
    if unloadable := [f for f in findings if f.rule in ("old-schema", "new-schema") and f.severity == "error"]:
        return unloadable  # nothing else in the file would be in effect
    return [f for f in findings if f.key not in unread or f.rule in ("wrong-type", "interpolated", *ignored.NAMES)]
