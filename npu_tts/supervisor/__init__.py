"""`vllm serve MODEL --omni`, checked before, proved by canary requests, and tried once more on the safe profile."""

import logging
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from npu_tts.config import models
from npu_tts.config.omni import Wishes
from npu_tts.config.omni.startup import Startup
from npu_tts.errors import InputError, NpuTtsError
from npu_tts.supervisor import arguments, preflight
from npu_tts.supervisor.attempt import Attempt, Deadlines, Failure

__all__ = ["Deadlines", "supervise"]

logger = logging.getLogger(__name__)

_BAD_USAGE = 2


def _vllm() -> str:
    found = shutil.which("vllm", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}")
    if found is None:
        raise NpuTtsError("There is no `vllm` command. Run this in the vllm-ascend image, with vLLM-Omni installed.")
    return found


def _profile(model_name: str, args: Sequence[str], wishes: Wishes) -> str:
    """That of a server which is up, and so has downloaded its model."""
    if model := models.find(model_name):
        with suppress(InputError):  # with the plugin off, the file was vLLM-Omni's to judge
            return Startup.of(model, arguments.settings_of(args), wishes).wishes.profile
    return wishes.profile


def supervise(
    model: str,
    args: Sequence[str],
    wishes: Wishes,
    deadlines: Deadlines,
    on_ready: Callable[[str], None],
    checks: bool = True,
    fallback: bool = True,
) -> int:
    """Serve until a signal comes, and return the server's exit status. `on_ready` gets its address and profile."""
    settings = arguments.settings_of(args)
    endpoint, command = arguments.endpoint_of(settings), [_vllm(), "serve", model, "--omni"]
    preflight.check_free(endpoint)
    if checks:
        preflight.examine(model)
    devices = preflight.lint(model, settings, wishes) if checks else wishes.devices

    def attempt(args: Sequence[str], wishes: Wishes) -> int:
        ours = {"NPU_TTS_DEVICES": ",".join(map(str, wishes.devices))}
        if wishes.names_profile:
            ours["NPU_TTS_PROFILE"] = wishes.profile
        try:
            return Attempt(model, endpoint, deadlines).run(
                [*command, *args],
                os.environ | ours,
                lambda: on_ready(f"{endpoint}, profile {_profile(model, args, wishes)}"),
            )
        except Failure as failure:
            if failure.status == _BAD_USAGE:
                raise InputError("The server refused its arguments or its config. Its reason is above.") from None
            raise

    plain = arguments.without_file(args)
    try:
        return attempt(args, wishes)
    except Failure:
        if not fallback or (wishes.profile == "safe" and plain == list(args)):
            raise
    aside = " Your config file is set aside, but for its devices." * (plain != list(args))
    logger.warning("Trying once more, on the safe profile, which is slower.%s", aside)
    try:
        return attempt(plain, replace(wishes, profile="safe", devices=devices))
    except Failure as failure:
        raise NpuTtsError(f"The safe profile failed too. {failure}") from None
