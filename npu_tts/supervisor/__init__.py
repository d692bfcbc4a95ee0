"""Runs `vllm serve MODEL --omni`: checks the host, sends test requests, and after a failure tries the safe profile."""

import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from npu_tts.config.omni import Overrides
from npu_tts.config.omni.startup import Startup, files_in
from npu_tts.errors import InputError, NpuTtsError
from npu_tts.supervisor import arguments, preflight
from npu_tts.supervisor.attempt import Attempt, Deadlines, Failure
from npu_tts.supervisor.fallback import Fallback

__all__ = ["Deadlines", "supervise"]

logger = logging.getLogger(__name__)

_BAD_USAGE = 2


def _vllm() -> str:
    found = shutil.which("vllm", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}")
    if found is None:
        raise NpuTtsError("There is no `vllm` command. Run this in the vllm-ascend image, with vLLM-Omni installed.")
    return found


def _profile(model_name: str, args: Sequence[str], overrides: Overrides) -> str:
    """The profile of a running server. Its model has been downloaded by now."""
    settings = arguments.settings_of(args)
    if model := preflight.known(model_name, settings):
        with suppress(InputError):  # with the plugin off, only vLLM-Omni judges the config file
            return Startup.of(model, settings, overrides).overrides.profile
    return overrides.profile


def supervise(
    model: str,
    args: Sequence[str],
    overrides: Overrides,
    deadlines: Deadlines,
    on_ready: Callable[[str], None],
    checks: bool,
    fallback: bool,
    options: Mapping[str, Any],
) -> int:
    """Serve until a signal comes, and return the server's exit status.

    `on_ready` gets the server's address and profile. `options` holds the fields of `Options` that the user gave.
    """
    args = arguments.completed(args, options)
    settings = arguments.settings_of(args)
    deadlines = replace(deadlines, drain=arguments.drain_seconds(settings))
    endpoint, command = arguments.endpoint_of(settings), [_vllm(), "serve", model, "--omni"]
    preflight.check_free(endpoint)
    if checks:
        preflight.examine(model)
    devices = preflight.lint(model, settings, overrides) if checks else overrides.devices
    if endpoint.local_host != endpoint.host and not endpoint.socket_path and not endpoint.api_key:
        logger.warning("The server will listen on every interface, and has no --api-key.")

    def attempt(args: Sequence[str], overrides: Overrides) -> int:
        ours = {"NPU_TTS_DEVICES": ",".join(map(str, overrides.devices))}
        if overrides.names_profile:
            ours["NPU_TTS_PROFILE"] = overrides.profile
        try:
            return Attempt(lambda: preflight.known(model, settings), endpoint, deadlines, len(devices)).run(
                [*command, *args],
                os.environ | ours,
                lambda passed: on_ready(
                    f"{endpoint}, profile {_profile(model, args, overrides)}{', unproved' * (not passed)}"
                ),
            )
        except Failure as failure:
            if failure.status == _BAD_USAGE:
                raise InputError("The server refused its arguments or its config. Its reason is above.") from None
            raise

    second = Fallback.of(model, args)
    try:
        return attempt(args, overrides)
    except Failure as failure:
        if not fallback or (overrides.profile == "safe" and not files_in(settings)):
            raise
        first = failure
    with tempfile.TemporaryDirectory(prefix="npu-tts-") as folder:
        try:
            args, overrides = second.prepare(replace(overrides, devices=devices), Path(folder))
        except NpuTtsError as error:
            raise NpuTtsError(f"{first} There is no second try. {error}") from None
        kept = " It replaces your config file's tuning, and keeps its other settings." * bool(files_in(settings))
        logger.warning("Trying once more, on the safe profile, which is slower.%s", kept)
        try:
            return attempt(args, overrides)
        except NpuTtsError as failure:
            raise NpuTtsError(f"The safe profile failed too. {failure}") from None
