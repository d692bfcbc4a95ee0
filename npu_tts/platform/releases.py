"""The releases of vLLM-Omni that npu-tts knows, and the packages that go with each.

To add a release, add one row to RELEASES and run scripts/write_releases.py. That script writes the files in
constraints/ and the table in docs/serving.md. The code names a release by its minor version: 30 means 0.30.x,
including its release candidates.
"""

import re
from dataclasses import dataclass
from importlib import metadata

from npu_tts.errors import InputError


def minor_of(version: str) -> int | None:
    match = re.match(r"v?0\.(\d{1,3})(?!\d)", version.strip())
    return int(match[1]) if match else None


@dataclass(frozen=True)
class PackageSet:
    omni: str | None  # None for a release of vllm-ascend that no vLLM-Omni goes with
    vllm: str
    ascend: str | None = None  # None until vllm-ascend publishes a matching release
    torch: str | None = None
    torch_npu: str | None = None
    transformers: str | None = None
    cann: tuple[str, ...] = ()
    triton: str | None = None  # the triton-ascend of its image, where we have looked it up. It is optional

    @property
    def packages(self) -> dict[str, str]:
        names = "vllm-omni", "vllm", "vllm-ascend", "torch", "torch-npu", "transformers"
        versions = self.omni, self.vllm, self.ascend, self.torch, self.torch_npu, self.transformers
        return {name: version for name, version in zip(names, versions, strict=True) if version}


@dataclass(frozen=True)
class OmniRelease(PackageSet):
    omni: str
    our_pipeline: bool = False
    tested: bool = False  # the tests install this release and run its own config loader
    main: bool = False  # the tests serve on this release, and the commands assume it when none is installed
    known_fault: tuple[str, int] | None = None  # a sentence for the doctor, and the number of vLLM-Omni's report
    more_pins: tuple[str, ...] = ()  # for its constraints file

    @property
    def minor(self) -> int:
        return int(self.omni.split(".")[1])


# The versions come from the requirements and the image of each vllm-ascend release. The oldest release is first.
# fmt: off
RELEASES = (
    OmniRelease("0.16.0", "0.16.0", "0.16.0rc1", "2.9.0", "2.9.0", "4.57", ("8.5",), "3.2.0", tested=True),
    OmniRelease("0.18.0", "0.18.0", "0.18.0", "2.9.0", "2.9.0", "4.57", ("8.5",),
                known_fault=("Voice cloning with Qwen3-TTS Base fails on an NPU", 2323)),
    OmniRelease("0.20.0", "0.20.2", "0.20.2rc1", "2.10.0", "2.10.0", "5.5.3", ("9.0.0",)),
    OmniRelease("0.22.0", "0.22.1", "0.22.1rc1", "2.10.0", "2.10.0", "5.5.4", ("9.0.0",)),
    OmniRelease("0.23.0rc1", "0.23.0", "0.23.0", "2.10.0", "2.10.0.post4", "5.5.4", ("9.1.0",)),
    OmniRelease("0.24.0", "0.24.0", "0.24.0rc1", "2.10.0", "2.10.0.post2", "5.13.0", ("9.0.1",), "3.2.1", tested=True,
                known_fault=("An uploaded voice on a CustomVoice checkpoint stops the server", 4800)),
    OmniRelease("0.26.0", "0.26.0", "0.26.0rc1", "2.10.0", "2.10.0.post4", None, ("9.1.0",),
                known_fault=("A chunk ramp crashes the fused RoPE under load", 5608)),
    OmniRelease("0.28.0", "0.28.0", "0.28.0rc1", "2.10.0", "2.10.0.post4", "5.14.1", ("9.1.0",), "3.2.2",
                our_pipeline=True, tested=True),
    OmniRelease("0.30.0", "0.30.0", "0.30.0rc2", "2.10.0", "2.10.0.post4", "5.14.1", ("9.2.0", "9.1.0"), "3.2.2",
                our_pipeline=True, tested=True, main=True, more_pins=("torchaudio==2.10.0", "torchvision==0.25.0")),
    OmniRelease("0.32.0rc1", "0.32.0", our_pipeline=True, tested=True),
)
# The embedded engine runs in these images, and no server does. When vLLM-Omni catches up, move the row to RELEASES.
WITHOUT_OMNI = (
    PackageSet(None, "0.35.0", "0.35.0rc1", "2.13.0", "2.13.0.post1", "5.19.0", ("9.2.1",), "3.6.0"),
)
# fmt: on

KNOWN = range(RELEASES[0].minor, RELEASES[-1].minor + 1)
WITH_OUR_PIPELINE = tuple(release.minor for release in RELEASES if release.our_pipeline)
TESTED = tuple(release.minor for release in RELEASES if release.tested)
(MAIN,) = (release.minor for release in RELEASES if release.main)


def since(minor: int) -> range:
    return range(minor, KNOWN.stop)


def before(minor: int) -> range:
    return range(KNOWN.start, minor)


def spell(minors: range | tuple[int, ...]) -> str:
    """The releases as text for a message, such as "0.16 to 0.32"."""
    if isinstance(minors, range) and len(minors) > 1:
        return f"0.{minors[0]} to 0.{minors[-1]}"
    return ", ".join(f"0.{minor}" for minor in minors)


def parse_release(version: str) -> int:
    minor = minor_of(version)
    if minor is None or minor not in KNOWN:
        raise InputError(f"npu-tts knows vLLM-Omni {spell(KNOWN)}, not {version!r}. Give --omni-version 0.{MAIN}.")
    return minor


def installed(package: str) -> str | None:
    """Read the version from the package's metadata, which works even if the package cannot be imported."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
