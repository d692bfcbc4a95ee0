"""`vllm serve MODEL --omni`, checked before, proved by canary requests, and tried once more on the safe profile."""

import logging
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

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
    """That of a server which is up, and so has downloaded its model."""
    settings = arguments.settings_of(args)
    if model := preflight.known(model_name, settings):
        with suppress(InputError):  # with the plugin off, the file was vLLM-Omni's to judge
            return Startup.of(model, settings, overrides).overrides.profile
    return overrides.profile


def supervise(
    model: str,
    args: Sequence[str],
    overrides: Overrides,
    deadlines: Deadlines,
    on_ready: Callable[[str], None],
    checks: bool = True,
    fallback: bool = True,
    lora: Path | None = None,
) -> int:
    """Serve until a signal comes, and return the server's exit status. `on_ready` gets its address and profile."""
    args = arguments.completed(args, lora)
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
            return Attempt(lambda: preflight.known(model, settings), endpoint, deadlines).run(
                [*command, *args],
                os.environ | ours,
                lambda proved: on_ready(
                    f"{endpoint}, profile {_profile(model, args, overrides)}{', unproved' * (not proved)}"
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
            args, overrides = second.plan(replace(overrides, devices=devices), Path(folder))
        except NpuTtsError as error:
            raise NpuTtsError(f"{first} There is no second try. {error}") from None
        kept = " It replaces your config file's tuning, and keeps its other settings." * bool(files_in(settings))
        logger.warning("Trying once more, on the safe profile, which is slower.%s", kept)
        try:
            return attempt(args, overrides)
        except NpuTtsError as failure:
            raise NpuTtsError(f"The safe profile failed too. {failure}") from None
