"""Checks that run before a server is started."""

import logging
import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from npu_tts import doctor
from npu_tts.config import models
from npu_tts.config.omni import Flags, Overrides
from npu_tts.config.omni.startup import Startup
from npu_tts.errors import InputError, NpuTtsError
from npu_tts.platform import hardware, releases
from npu_tts.platform.variables import is_on
from npu_tts.supervisor.arguments import Endpoint, typed

logger = logging.getLogger(__name__)

_IMPORT_SECONDS = 300  # on a busy node, a healthy import of vLLM-Omni can take longer than doctor's own deadline


def check_free(endpoint: Endpoint) -> None:
    """Another server at the same address would answer our test requests."""
    try:
        if endpoint.socket_path:
            with socket.socket(socket.AF_UNIX) as probe:
                probe.connect(endpoint.socket_path)
        else:
            socket.create_connection((endpoint.local_host, endpoint.port), timeout=2).close()
    except OSError:
        return
    raise InputError(f"Something is already listening on {endpoint}. Stop it, or choose another --port.")


def examine(model_name: str) -> None:
    checks = doctor.examine(model_name, _IMPORT_SECONDS)
    for check in checks:
        logger.info("%s", check)
    if errors := [check for check in checks if check.status == "error"]:
        kind = InputError if all(check.topic == "model" for check in errors) else NpuTtsError
        raise kind(
            " ".join(
                ["Doctor found an error.", *(check.message for check in errors), "--no-preflight skips this check."]
            )
        )
    if releases.installed("vllm") and not releases.installed("vllm-omni"):
        raise NpuTtsError("vLLM is installed without vLLM-Omni, which a server needs. Doctor's advice is above.")


def release() -> int | None:
    """The minor version of the installed vLLM-Omni, if it is one that we know."""
    minor = releases.minor_of(releases.installed("vllm-omni") or "")
    return minor if minor in releases.KNOWN else None


def plugin_is_on() -> bool:
    listed = os.environ.get("VLLM_PLUGINS", "npu_tts").split(",")
    return "npu_tts" in listed and not is_on(os.environ.get("NPU_TTS_DISABLE", ""))


def known(model_name: str, settings: Mapping[str, Any]) -> models.Model | None:
    with suppress(InputError):  # vLLM may still know the name
        return models.find(model_name, _revision(settings))
    return None


def folder_of(model_name: str, settings: Mapping[str, Any]) -> Path | None:
    with suppress(InputError):
        return models.path_of(model_name, _revision(settings))
    return None


def _revision(settings: Mapping[str, Any]) -> str | None:
    return str(settings["revision"]) if settings.get("revision") else None


def lint(model_name: str, settings: Mapping[str, Any], overrides: Overrides) -> tuple[int, ...]:
    """Judge the config as the plugin will, which also logs the warnings. Returns the devices of its first stage."""
    minor, model, cards = release(), known(model_name, settings), hardware.detect()
    if not (model and cards and minor and plugin_is_on()):
        logger.info(
            "The config is not linted: that needs a card, a known model and a known release, with the plugin on."
        )
        return overrides.devices
    flags = Flags.among(typed(dict(settings)))
    result = Startup.of(model, settings, overrides).config(cards, minor, flags, folder_of(model_name, settings))
    logger.info("The config has no error.")
    return result.devices
