"""The vLLM-Omni plugin. vLLM calls these two entry points in every process that it starts, so they import little."""

import functools
import logging
import os
from importlib import metadata

from npu_tts.platform.host import in_dry_run

logger = logging.getLogger(__name__)

OMNI_RELEASE = "0.30"


def _log_with_vllm() -> None:
    """vLLM sets up only its own logger, so the engine's reports would go nowhere."""
    ours, theirs = logging.getLogger("npu_tts"), logging.getLogger("vllm")
    if theirs.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), False
        ours.setLevel(theirs.level)


@functools.cache
def register() -> None:
    """Add our pipelines and make them the default. Off Ascend, or with NPU_TTS_DISABLE=1, this changes nothing."""
    _log_with_vllm()
    if os.environ.get("NPU_TTS_DISABLE", "").lower() not in ("", "0", "false", "no", "off"):
        logger.info("npu-tts is switched off by NPU_TTS_DISABLE.")
        return
    try:
        release = metadata.version("vllm-omni")
    except metadata.PackageNotFoundError:
        return
    from vllm.platforms import current_platform

    if current_platform.device_type != "npu":
        return
    if not release.startswith(f"{OMNI_RELEASE}."):
        logger.warning("npu-tts supports vLLM-Omni %s, not %s, so it changes nothing.", OMNI_RELEASE, release)
        return
    from npu_tts.serving import pipelines

    pipelines.install()


@functools.cache
def prepare_dry_run() -> None:
    """Listed as a platform plugin because those load first. By returning None it leaves the platform to vllm-ascend."""
    if in_dry_run():
        from npu_tts.serving import standin

        standin.install()
