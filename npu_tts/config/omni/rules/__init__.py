"""The lint rules for vLLM-Omni's configs. Each file covers one kind of problem, and importing it adds its rules."""

from dataclasses import replace

from npu_tts.config.findings import SEVERITIES, Finding
from npu_tts.config.omni.effective import EffectiveConfig
from npu_tts.config.omni.rules import adapters, capacity, graphs, ignored, our_pipeline, precision, speech, structure
from npu_tts.config.omni.rules.base import rule as RULES

__all__ = ["RULES", "on_ours", "run_rules"]

_RULE_MODULES = adapters, capacity, graphs, ignored, our_pipeline, precision, speech, structure

_GENERAL = "our-unread", "our-options"


def run_rules(cfg: EffectiveConfig) -> list[Finding]:
    """A mistyped or interpolated value gets only that finding, and none of the findings for a missing key."""
    unread = {key for _, key in (*cfg.mistyped, *cfg.interpolated)}
    findings = RULES.run(cfg, cfg.release)
    if unloadable := [f for f in findings if f.rule in ("old-schema", "new-schema") and f.severity == "error"]:
        return unloadable  # nothing else in the file would be in effect
    findings = [f for f in findings if f.key not in unread or f.rule in ("wrong-type", "interpolated", *ignored.NAMES)]
    return on_ours(findings) if cfg.served_by_ours else findings


def on_ours(findings: list[Finding]) -> list[Finding]:
    """On our pipeline an ignored key is an error. A general finding is dropped if a specific one covers its key."""
    findings = [replace(f, severity="error") if f.rule in ignored.NAMES else f for f in findings]
    explained = {(f.place, f.key) for f in findings if f.severity == "error" and f.rule not in _GENERAL}
    kept = (f for f in findings if f.rule not in _GENERAL or (f.place, f.key) not in explained)
    return sorted(kept, key=lambda finding: SEVERITIES.index(finding.severity))
