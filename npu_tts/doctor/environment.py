"""Checks for environment variables that break graphs or disable the plugin."""

import os
from collections.abc import Iterator

from npu_tts.doctor.check import Check
from npu_tts.platform import variables


def checks() -> Iterator[Check]:
    traps = list(variables.sprung(os.environ))
    for trap in traps:
        value = os.environ[trap.name]
        message = f"With {trap.name}={value}, {trap.consequence}."
        yield Check("environment", "error" if trap.fatal else "warning", message, trap.fix, {trap.name: value})
    if not traps:
        yield Check("environment", "ok", "No variable breaks graphs or disables the plugin.")
