"""Checks for environment variables that break graphs or disable the plugin."""

import os
from collections.abc import Iterator

from npu_tts.doctor.check import Check
from npu_tts.platform import variables


def checks() -> Iterator[Check]:
    harmful = variables.harmful_in(os.environ)
    for variable in harmful:
        name, value = variable.name, os.environ[variable.name]
        message = f"With {name}={value}, {variable.consequence}."
        yield Check("environment", "error" if variable.fatal else "warning", message, variable.fix, {name: value})
    if not harmful:
        yield Check("environment", "ok", "No variable breaks graphs or disables the plugin.")
