"""`vllm serve MODEL --omni`, checked before, proved by canary requests, and tried once more on the safe profile."""

import logging
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from npu_tts.config.omni import Wishes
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

    def attempt(args: Sequence[str], profile: str, devices: Sequence[int]) -> int:
        ours = {"NPU_TTS_PROFILE": profile, "NPU_TTS_DEVICES": ",".join(map(str, devices))}
        try:
            return Attempt(model, endpoint, deadlines).run(
                [*command, *args], os.environ | ours, lambda: on_ready(f"{endpoint}, profile {profile}")
            )
        except Failure as failure:
            if failure.status == _BAD_USAGE:
                raise InputError("The server refused its arguments or its config. Its reason is above.") from None
            raise

    plain = arguments.without_file(args)
    try:
        return attempt(args, wishes.profile, wishes.devices)
    except Failure:
        if not fallback or (wishes.profile == "safe" and plain == list(args)):
            raise
    aside = " Your config file is set aside, but for its devices." * (plain != list(args))
    logger.warning("Trying once more, on the safe profile, which is slower.%s", aside)
    try:
        return attempt(plain, "safe", devices)
    except Failure as failure:
        raise NpuTtsError(f"The safe profile failed too. {failure}") from None
