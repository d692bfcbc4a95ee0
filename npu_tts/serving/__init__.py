"""The vLLM-Omni plugin. vLLM calls these entry points in every process that it starts, so they import little."""

import functools
import logging
import os

from npu_tts.platform import releases
from npu_tts.platform.host import in_dry_run
from npu_tts.platform.variables import is_on

logger = logging.getLogger(__name__)


def _log_with_vllm() -> None:
    """vLLM sets up only its own logger, so the engine's reports would go nowhere."""
    logging.getLogger("npu_tts").parent = logging.getLogger("vllm")


@functools.cache
def active_release() -> int | None:
    """The release of vLLM-Omni that the plugin acts on. None where it changes nothing."""
    _log_with_vllm()
    if is_on(os.environ.get("NPU_TTS_DISABLE", "")):
        logger.info("npu-tts is switched off by NPU_TTS_DISABLE.")
        return None
    version = releases.installed("vllm-omni")
    from vllm.platforms import current_platform

    if version is None or current_platform.device_type != "npu":
        return None
    if (release := releases.minor_of(version)) not in releases.KNOWN:
        logger.warning(
            "npu-tts knows vLLM-Omni %s, not %s, so it changes nothing.", releases.spell(releases.KNOWN), version
        )
        return None
    from npu_tts.serving import entries

    if not entries.ways_in():
        logger.warning("npu-tts does not recognise how this vLLM-Omni %s starts, so it changes nothing.", version)
        return None
    return release


@functools.cache
def register() -> None:
    """Add our pipelines. Off Ascend, or with NPU_TTS_DISABLE=1, this changes nothing."""
    if active_release() in releases.WITH_OUR_PIPELINE:
        from npu_tts.serving import api, pipelines

        pipelines.install()
        api.install()


# These two are listed as platform plugins because those load first: Python's `Omni(...)` reads its config before any
# general plugin. By returning None they leave the platform to vllm-ascend.


@functools.cache
def watch_configs() -> None:
    if releases.installed("vllm-ascend") and releases.installed("vllm-omni"):
        from npu_tts.serving import entries

        entries.watch()


@functools.cache
def prepare_dry_run() -> None:
    if in_dry_run():
        from npu_tts.serving import standin

        standin.install()
