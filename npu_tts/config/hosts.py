"""Finds the chip and the release for a command: from its flags, from this host, or else from a stated default."""

from npu_tts.errors import InputError, NpuTtsError
from npu_tts.platform import hardware, releases
from npu_tts.platform.hardware import Hardware

ASSUMED_CHIP = "910B3"


def find_hardware(chip: str | None, free_gib: float | None, assumed: list[str]) -> Hardware:
    """A named chip means idle cards on another host, so this host's cards are not queried."""
    if chip is not None and not chip.strip():
        raise InputError("--chip is empty. Give a name such as 910B3, A3 or 310P.")
    try:
        found = hardware.detect() if chip is None else hardware.named(chip)
    except NpuTtsError as error:
        raise NpuTtsError(f"{error} Give --chip, or run `npu-tts doctor`.") from None
    if found is None:
        assumed.append(f"No Ascend card was found, so this is for an idle {ASSUMED_CHIP}. Name yours with --chip.")
        found = hardware.named(ASSUMED_CHIP)
    return found if free_gib is None else found.with_free(free_gib)


def find_release(version: str | None, assumed: list[str]) -> int:
    version = version or releases.installed("vllm-omni")
    if version is None:
        assumed.append(f"vLLM-Omni is not installed, so this is for 0.{releases.MAIN}. Name yours with --omni-version.")
        return releases.MAIN
    return releases.parse_release(version)
