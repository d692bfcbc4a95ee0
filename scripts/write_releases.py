"""Write the files that follow from the table of releases in npu_tts/platform/releases.py."""

import re
from pathlib import Path

from npu_tts.platform.outputs import write_text
from npu_tts.platform.releases import MAIN, RELEASES, TESTED, WITHOUT_OMNI, OmniRelease, PackageSet

ROOT = Path(__file__).parents[1]
_NOTICE = "# scripts/write_releases.py writes this file."
_PACKAGES = "vLLM-Omni", "vLLM", "vllm-ascend", "torch", "torch-npu", "transformers", "triton-ascend", "CANN"
_COLUMNS = *_PACKAGES, "Pipeline", "Tested"


def _constraints(release: OmniRelease) -> str:
    about = f"# The packages that go with vLLM-Omni 0.{release.minor}: pip install -c THIS_FILE ."
    if not release.ascend:
        about = f"# vLLM-Omni 0.{release.minor} has no vllm-ascend yet. The tests use the one of 0.{MAIN}."
    pins = [f"{name}=={version}{'.*' * (version.count('.') == 1)}" for name, version in release.packages.items()]
    return "\n".join([_NOTICE, about, *pins, *release.more_pins, ""])


def _cells(known: PackageSet) -> list[str]:
    versions = known.omni, known.vllm, known.ascend, known.torch, known.torch_npu, known.transformers, known.triton
    return [version or "-" for version in (*versions, " or ".join(known.cann))]


def _table() -> str:
    rows: list[tuple[str, ...]] = [_COLUMNS, ("---",) * len(_COLUMNS)]
    for release in RELEASES:
        tested = "Yes, and the default" if release.main else "Yes" if release.tested else "No"
        rows.append((*_cells(release), "Ours" if release.our_pipeline else "Stock", tested))
    rows += [(*_cells(known), "No server", "No") for known in WITHOUT_OMNI]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def files() -> dict[Path, str]:
    """Return the text that each file should have."""
    page, others = ROOT / "docs/serving.md", " ".join(f"0.{minor}" for minor in TESTED if minor != MAIN)
    return {
        **{ROOT / f"constraints/vllm-omni-0.{release.minor}.txt": _constraints(release) for release in RELEASES},
        ROOT / "constraints/releases.mk": f"{_NOTICE}\nMAIN_RELEASE := 0.{MAIN}\nOTHER_RELEASES := {others}\n",
        page: re.sub(r"^\| vLLM-Omni \| vLLM \|.*\n(\|.*\n)*", _table(), page.read_text("utf-8"), flags=re.MULTILINE),
    }


if __name__ == "__main__":
    for path, text in files().items():
        if not path.exists() or path.read_text("utf-8") != text:  # a newer file would make `make` install again
            write_text(path, text)
