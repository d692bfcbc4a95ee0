"""Finds problems with this host, its packages or a model's folder. This package imports neither torch nor vLLM."""

from npu_tts.doctor import cards, environment, imports, model, packages
from npu_tts.doctor.check import Check

__all__ = ["DEADLINE_SECONDS", "Check", "examine"]

DEADLINE_SECONDS = 60


def examine(model_name: str | None = None, deadline: float | None = DEADLINE_SECONDS) -> list[Check]:
    """Each import runs in a child process and gets `deadline` seconds. If that is None, nothing is imported."""
    folder = list(model.checks(model_name, deadline)) if model_name else []  # first, since a mistyped name is refused
    checks = [*cards.checks(), *packages.checks(), *environment.checks()]
    return [*checks, *(imports.checks(deadline) if deadline else ()), *folder]
