"""Checks that CANN and the installed packages form a set that is known to work together."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from npu_tts.doctor.check import Check
from npu_tts.platform import releases, torch_pair
from npu_tts.platform.host import has_card, in_dry_run
from npu_tts.platform.releases import RELEASES, WITHOUT_OMNI, PackageSet

_CANN_HOMES = "/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest"
_SERVING = "vllm-omni", "vllm", "vllm-ascend"
_REPORTS = "https://github.com/vllm-project/vllm-omni/issues"
_COMPLETE = [release for release in RELEASES if release.ascend]


def cann_version() -> str | None:
    """Read the version from the toolkit's install record, as torch-npu does."""
    home = os.environ.get("ASCEND_HOME_PATH")
    for folder in map(Path, [home] if home else _CANN_HOMES):
        for path in sorted((*folder.glob("ascend_*_install.info"), *folder.glob("*-linux/ascend_*_install.info"))):
            text = path.read_text(errors="replace") if os.access(path, os.R_OK) else ""
            if match := re.search(r"^version=(\S+)", text, re.MULTILINE | re.IGNORECASE):
                return match[1]
    return None


def _agrees(version: str | None, wanted: str) -> bool:
    """4.57.3 agrees with 4.57, 2.10.0.post4 and 2.10.0+cpu with 2.10.0, and a release candidate with its release."""
    return version is not None and bool(re.match(rf"{re.escape(re.sub(r'rc[0-9]+$', '', wanted))}(?![0-9])", version))


def _differences(known: PackageSet, found: dict[str, str | None]) -> dict[str, str]:
    return {name: wanted for name, wanted in known.packages.items() if not _agrees(found[name], wanted)}


def nearest(found: dict[str, str | None]) -> PackageSet:
    """The known set that needs the fewest changes. A serving package counts three times, and the newest wins a tie.

    If vLLM-Omni is installed, the user wants to serve, so only the sets that have it count.
    """

    def distance(known: PackageSet) -> int:
        return sum(3 if name in _SERVING else 1 for name in _differences(known, found)) + (not known.transformers)

    sets: list[PackageSet] = [*_COMPLETE, *(() if found["vllm-omni"] else WITHOUT_OMNI)]
    return min(reversed(sets), key=distance)


def checks() -> Iterator[Check]:
    found = {name: releases.installed(name) for name in _COMPLETE[-1].packages}
    listed = ", ".join(f"{name} {version}" for name, version in found.items() if version) or "none of them"
    serving = any(found[name] for name in _SERVING)
    known = nearest(found) if serving else _COMPLETE[-1]
    changes = _differences(known, found)
    facts = {"installed": found, "known_set": not changes, "nearest": known.packages}
    yield from _cann(known if serving else None)
    pins = " ".join(f"{name}=={version}" for name, version in changes.items())
    title = f"vLLM-Omni {known.omni}" if known.omni else f"vllm-ascend {known.ascend}"
    image = f" in the vllm-ascend {known.ascend} image" if known.omni else ""
    fix = f"The nearest known set is {title}{image}. It needs {pins}."
    if not changes:
        yield Check("packages", "ok", f"The known set of {title}: {listed}.", facts=facts)
    elif not serving:
        message = f"vLLM-Omni is not installed, but only serving needs it. Found: {listed}."
        yield Check("packages", "note", message, fix, facts)
    else:
        broken = len({releases.minor_of(found[name] or "") for name in _SERVING if name in known.packages}) > 1
        yield Check("packages", "error" if broken else "warning", f"These are not a known set: {listed}.", fix, facts)
    yield from _without_omni(found["vllm-ascend"])
    yield from _triton(known if serving else None)
    yield from _torch(found["torch"], found["torch-npu"])
    yield from _release(releases.minor_of(found["vllm-omni"] or ""))


def _cann(known: PackageSet | None) -> Iterator[Check]:
    version, needed = cann_version(), has_card() and not in_dry_run()
    status: Literal["error", "note"] = "error" if needed else "note"
    if version is None:
        yield Check("CANN", status, "CANN was not found.", "Install it, and source its set_env.sh.")
    elif "ASCEND_HOME_PATH" not in os.environ:
        message = f"CANN {version} is installed, but ASCEND_HOME_PATH is not set."
        yield Check("CANN", status, message, "Source its set_env.sh.", {"version": version})
    elif known and not any(_agrees(version, wanted) for wanted in known.cann):
        message = f"CANN is {version}, and vllm-ascend {known.ascend} is built on {' or '.join(known.cann)}."
        yield Check("CANN", "warning", message, "Use the vllm-ascend image of that release.", {"version": version})
    else:
        yield Check("CANN", "ok", f"CANN {version}.", facts={"version": version})


def _without_omni(ascend: str | None) -> Iterator[Check]:
    if any(_agrees(ascend, known.vllm) for known in WITHOUT_OMNI):
        message = f"No known vLLM-Omni goes with vllm-ascend {ascend}. `speak` works here, and a server does not."
        yield Check("packages", "note", message, f"To serve, use the vllm-ascend {_COMPLETE[-1].ascend} image.")


def _triton(known: PackageSet | None) -> Iterator[Check]:
    if known and known.triton and (version := releases.installed("triton-ascend")):
        if _agrees(version, known.triton):
            yield Check("packages", "ok", f"triton-ascend {version}.")
        else:
            message = f"triton-ascend is {version}, and vllm-ascend {known.ascend} is built with {known.triton}."
            yield Check("packages", "warning", message, "Use the one from its image, or set NPU_TTS_TRITON=0.")


def _torch(torch: str | None, npu: str | None) -> Iterator[Check]:
    if npu is None and has_card():
        yield Check("packages", "error", "torch-npu is not installed.", "Install the one that matches torch and CANN.")
    elif npu and torch and (fault := torch_pair.fault(torch, npu, *map(torch_pair.folder_of, ("torch", "torch_npu")))):
        yield Check("packages", "error" if fault.fatal else "warning", fault.message, fault.fix)


def _release(minor: int | None) -> Iterator[Check]:
    upgrade = f"Use vLLM-Omni {releases.spell(releases.WITH_OUR_PIPELINE)}."
    for release in RELEASES:
        if release.minor == minor and release.known_fault:
            fault, report = release.known_fault
            yield Check("packages", "warning", f"0.{minor} has a known fault. {fault}: {_REPORTS}/{report}", upgrade)
    if minor is not None and minor not in releases.WITH_OUR_PIPELINE:
        does = "gives the stock stages their NPU config" if minor in releases.KNOWN else "changes nothing"
        yield Check("packages", "note", f"vLLM-Omni 0.{minor} cannot run our pipeline. The plugin {does}.", upgrade)
