"""Which releases of vLLM-Omni, vLLM, vllm-ascend, torch and CANN go together."""

import re
from dataclasses import dataclass
from importlib import metadata

from npu_tts.errors import InputError

# vLLM-Omni's releases are named here by their minor version: 30 is 0.30.x, its release candidates included.
FIRST, LAST, MAIN = 16, 32, 30


def since(minor: int) -> range:
    return range(minor, LAST + 1)


def before(minor: int) -> range:
    return range(FIRST, minor)


KNOWN = since(FIRST)
WITH_OUR_PIPELINE = (28, 30, 32)


@dataclass(frozen=True)
class PackageSet:
    omni: str
    vllm: str
    ascend: str
    torch: str
    torch_npu: str
    transformers: str | None
    cann: tuple[str, ...]

    @property
    def packages(self) -> dict[str, str]:
        names = "vllm-omni", "vllm", "vllm-ascend", "torch", "torch-npu", "transformers"
        versions = self.omni, self.vllm, self.ascend, self.torch, self.torch_npu, self.transformers
        return {name: version for name, version in zip(names, versions, strict=True) if version}


# From each vllm-ascend release's requirements and image, paired with vLLM-Omni by minor version. 0.32 has no partner.
SETS = (
    PackageSet("0.16.0", "0.16.0", "0.16.0rc1", "2.9.0", "2.9.0", "4.57", ("8.5",)),
    PackageSet("0.18.0", "0.18.0", "0.18.0", "2.9.0", "2.9.0", "4.57", ("8.5",)),
    PackageSet("0.20.0", "0.20.2", "0.20.2rc1", "2.10.0", "2.10.0", "5.5.3", ("9.0.0",)),
    PackageSet("0.22.0", "0.22.1", "0.22.1rc1", "2.10.0", "2.10.0", "5.5.4", ("9.0.0",)),
    PackageSet("0.23.0rc1", "0.23.0", "0.23.0", "2.10.0", "2.10.0.post4", "5.5.4", ("9.1.0",)),
    PackageSet("0.24.0", "0.24.0", "0.24.0rc1", "2.10.0", "2.10.0.post2", "5.13.0", ("9.0.1",)),
    PackageSet("0.26.0", "0.26.0", "0.26.0rc1", "2.10.0", "2.10.0.post4", None, ("9.1.0",)),
    PackageSet("0.28.0", "0.28.0", "0.28.0rc1", "2.10.0", "2.10.0.post4", "5.14.1", ("9.1.0",)),
    PackageSet("0.30.0", "0.30.0", "0.30.0rc2", "2.10.0", "2.10.0.post4", "5.14.1", ("9.2.0", "9.1.0")),
)


def installed(package: str) -> str | None:
    """From its metadata, so a package that cannot be imported has a version too."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def minor_of(version: str) -> int | None:
    match = re.match(r"v?0\.(\d{1,3})(?!\d)", version.strip())
    return int(match[1]) if match else None


def parse_release(version: str) -> int:
    minor = minor_of(version)
    if minor is None or minor not in KNOWN:
        raise InputError(
            f"npu-tts knows vLLM-Omni 0.{FIRST} to 0.{LAST}, not {version!r}. Give --omni-version 0.{MAIN}."
        )
    return minor


def spell(minors: range | tuple[int, ...]) -> str:
    if isinstance(minors, range) and len(minors) > 1:
        return f"0.{minors[0]} to 0.{minors[-1]}"
    return ", ".join(f"0.{minor}" for minor in minors)
