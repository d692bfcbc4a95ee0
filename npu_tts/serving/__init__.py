"""The vLLM-Omni plugin. vLLM calls these entry points in every process that it starts, so they import little."""

import functools
import logging
import os

from npu_tts.platform import releases
from npu_tts.platform.variables import is_on

logger = logging.getLogger(__name__)


def _log_with_vllm() -> None:
    """vLLM configures only its own logger. Without this, the engine's log messages would be lost."""
    logging.getLogger("npu_tts").parent = logging.getLogger("vllm")


@functools.cache
def active_release() -> int | None:
    """The installed release of vLLM-Omni, or None if the plugin must change nothing here."""
    _log_with_vllm()
    if is_on(os.environ.get("NPU_TTS_DISABLE", "")):
        logger.info("npu-tts is switched off by NPU_TTS_DISABLE.")
        return None
    version = releases.installed("vllm-omni")
    from vllm.platforms import current_platform

    if version is None or current_platform.device_type != "npu":
        return None
    if (release := releases.minor_of(version)) not in releases.KNOWN:
        known = releases.spell(releases.KNOWN)
        logger.warning("npu-tts knows vLLM-Omni %s, not %s, so it changes nothing.", known, version)
        return None
    from npu_tts.serving import entries

    if not entries.hook_targets():
        logger.warning("npu-tts does not recognise how this vLLM-Omni %s starts, so it changes nothing.", version)
        return None
    return release


@functools.cache
def register() -> None:
    """Register our pipelines. On a host that is not Ascend, or with NPU_TTS_DISABLE=1, this changes nothing."""
    if active_release() in releases.WITH_OUR_PIPELINE:
        from npu_tts.serving import api, pipelines

        pipelines.install()
        api.install()


@functools.cache
def watch_configs() -> None:
    """Hook the start of vLLM-Omni, so that we can choose its config.

    This is a platform plugin, because `Omni(...)` reads its config before any general plugin loads. It returns None,
    so vllm-ascend remains the platform.
    """
    if releases.installed("vllm-ascend") and releases.installed("vllm-omni"):
        from npu_tts.serving import entries

        entries.watch()
