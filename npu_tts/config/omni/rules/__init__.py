"""The lint rules for vLLM-Omni's configs, a file for each kind of fault. Importing a file adds its rules."""

from dataclasses import replace

from npu_tts.config.findings import SEVERITIES, Finding
from npu_tts.config.omni.case import Case
from npu_tts.config.omni.rules import adapters, capacity, graphs, ignored, our_pipeline, precision, speech, structure
from npu_tts.config.omni.rules.base import rule as RULES

__all__ = [
    "RULES",
    "adapters",
    "capacity",
    "graphs",
    "ignored",
    "judge",
    "our_pipeline",
    "precision",
    "speech",
    "structure",
]

_GENERAL = "our-unread", "our-options"


def judge(case: Case) -> list[Finding]:
    """A value that is mistyped or interpolated gets that one finding, not those that its absence would."""
    unread = {key for _, key in (*case.mistyped, *case.interpolated)}
    findings = RULES.run(case, case.release)
    if unloadable := [f for f in findings if f.rule in ("old-schema", "new-schema") and f.severity == "error"]:
        return unloadable  # nothing else in the file would be in effect
    findings = [f for f in findings if f.key not in unread or f.rule in ("wrong-type", "interpolated", *ignored.NAMES)]
    return on_ours(findings) if case.served_by_ours else findings


def on_ours(findings: list[Finding]) -> list[Finding]:
    """Our pipeline drops nothing: a key that would be ignored is an error, and is reported once."""
    findings = [replace(f, severity="error") if f.rule in ignored.NAMES else f for f in findings]
    explained = {(f.place, f.key) for f in findings if f.severity == "error" and f.rule not in _GENERAL}
    kept = (f for f in findings if f.rule not in _GENERAL or (f.place, f.key) not in explained)
    return sorted(kept, key=lambda finding: SEVERITIES.index(finding.severity))
