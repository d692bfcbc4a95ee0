"""What a dry run counted and found, across all its processes."""

import json
import os
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from npu_tts.errors import NpuTtsError
from npu_tts.platform.host import DRY_RUN_VARIABLE, in_dry_run

FORMAT_VERSION = 1
TOTALS = ("host_launches", "replays", "device_kernels", "syncs", "cpu_fallbacks", "graphs")
COUNTERS_FILE = "counters"
FINDINGS_FILE = "findings"
_LEGEND_FILE = "legend"

# The kinds of finding, the gravest first, with the usual fix.
FIXES = {
    "contract_violation": "Keep the call within the vendor's contract for this chip, or use plain PyTorch there.",
    "not_for_graphs": "Huawei documents this operator as unsupported in a graph. Use another, or leave it eager.",
    "cpu_fallback": "torch-npu computes this on the host. Write it with operators that the NPU has.",
    "blocking_call": "The host waits here. In a loop, keep the value on the device or copy from pinned memory.",
    "non_contiguous_input": "The fused operator needs a copy of this input first. Produce it contiguous.",
}


@dataclass(frozen=True)
class Report:
    chip: str
    totals: dict[str, int]
    kernels: dict[str, int]
    findings: list[dict[str, Any]]

    def write(self, path: Path) -> None:
        content = {"version": FORMAT_VERSION, "chip": self.chip, **self.totals}
        text = json.dumps(content | {"kernels": self.kernels, "findings": self.findings}, indent=2) + "\n"
        if path.exists() and not path.is_file():  # a pipe or a terminal
            path.write_text(text)
            return
        partial = path.with_name(f".{path.name}.partial")
        partial.write_text(text)
        partial.replace(path)

    def summary(self) -> str:
        totals = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in self.totals.items())
        lines = [f"Dry run for {self.chip}: {totals}."]
        for found in self.findings:
            if found["kind"] != "blocking_call":  # every upload of a weight is one; the report file lists them
                lines.append("  {file}:{line}: {kind} x{count}: {detail}".format(**found))
        return "\n".join(lines)


class Tally:
    """Reads the files that a run's processes count into."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._chip, self._kernels = json.loads((folder / _LEGEND_FILE).read_bytes())
        self._found: Counter[bytes] = Counter()
        self._read_up_to = 0

    @classmethod
    def create(cls, folder: Path, chip: str, kernels: list[str]) -> "Tally":
        (folder / _LEGEND_FILE).write_text(json.dumps([chip, kernels]))
        (folder / COUNTERS_FILE).write_bytes(bytes(8 * (len(TOTALS) + len(kernels))))
        (folder / FINDINGS_FILE).touch()
        return cls(folder)

    def read(self) -> Report:
        counts = array("q", (self._folder / COUNTERS_FILE).read_bytes())
        kernels = Counter(dict(zip(self._kernels, counts[len(TOTALS) :], strict=True)))
        with (self._folder / FINDINGS_FILE).open("rb") as file:
            file.seek(self._read_up_to)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read_up_to += sum(map(len, lines))
        self._found.update(lines)
        findings = [json.loads(line) | {"count": count} for line, count in self._found.most_common()]
        findings.sort(key=lambda found: list(FIXES).index(found["kind"]))
        return Report(
            self._chip,
            dict(zip(TOTALS, counts, strict=False)),
            dict((+kernels).most_common()),
            [found | {"fix": FIXES[found["kind"]]} for found in findings],
        )


def counted_apart(folder: Path) -> dict[str, str]:
    """The variables that keep a child's work out of this run's totals. It counts into `folder`."""
    if not in_dry_run():
        return {}
    Tally.create(folder, *json.loads(Path(os.environ[DRY_RUN_VARIABLE], _LEGEND_FILE).read_bytes()))
    return {DRY_RUN_VARIABLE: str(folder)}


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """Inside a dry run: on exit, the counter holds what the block added to each total and to each kernel's count."""
    if not in_dry_run():
        raise NpuTtsError("Launches can be counted only under `npu-tts dry-run`.")
    tally = Tally(Path(os.environ[DRY_RUN_VARIABLE]))
    added: Counter[str] = Counter()
    before = tally.read()
    yield added
    after = tally.read()
    added.update(Counter(after.totals | after.kernels) - Counter(before.totals | before.kernels))
