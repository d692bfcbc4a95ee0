"""Resolves, lints and migrates vLLM-Omni's configs, and completes them for the server."""

from dataclasses import replace

from npu_tts.config.document import Section
from npu_tts.config.findings import Finding
from npu_tts.config.models import Model
from npu_tts.config.omni import effective
from npu_tts.config.omni.flags import Flags
from npu_tts.config.omni.migration import migrate
from npu_tts.config.omni.plan import Overrides
from npu_tts.config.omni.resolver import resolve
from npu_tts.config.omni.rules import RULES, run_rules
from npu_tts.platform.hardware import Hardware
from npu_tts.platform.releases import WITH_OUR_PIPELINE

__all__ = ["RULES", "Flags", "Overrides", "lint", "migrate", "resolve"]


def lint(
    file: Section, model: Model | None, hardware: Hardware, release: int, flags: Flags | None = None
) -> list[Finding]:
    """If `model` is None, the kind of model is taken from the file where possible."""
    given = effective.build(file, model, hardware, release, flags)
    defaults_to_ours = (
        given.kind and release in WITH_OUR_PIPELINE and "pipeline" not in given.top and not given.written_for_stock
    )
    return run_rules(replace(given, defaults_to_ours=bool(defaults_to_ours)))
