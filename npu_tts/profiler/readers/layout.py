"""Finds the files of a capture, in each of the layouts that the profilers have used."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from npu_tts.errors import InputError
from npu_tts.platform.text import open_text

MAX_DEPTH = 4  # how many folders deep a capture is looked for
_PARTS = r"(?P<series>{}(?:_\d{{1,10}})*)(?:_slice_(?P<slice>\d+))?(?:_(?P<time>\d{{14,}}))?(?:_slice_(?P<late>\d+))?"
_PATTERNS = {
    "tables": re.compile(_PARTS.format("(?:kernel_details|op_summary)") + r"\.csv"),
    "traces": re.compile(_PARTS.format("(?:trace_view|msprof)") + r"\.json(?:\.gz)?"),
    "databases": re.compile(_PARTS.format("(?:ascend_pytorch_profiler|msprof)") + r"\.db"),
    "statistics": re.compile(_PARTS.format("op_statistic") + r"\.csv"),
    "steps": re.compile(_PARTS.format("step_trace_time") + r"\.csv"),
}
_TORCH_TRACE = re.compile(r"(.*\.pt\.trace|trace(_rank\d+)?)\.json(\.gz)?")
_COMPANION = re.compile(
    r"(op_statistic|api_statistic|task_time|step_trace|operator_|profiler_(info|metadata)|analysis\.db|npu-tts\.jsonl"
    r"|msprof_tx|memory_record|communication).*"
)
_EXPORTS = ("ASCEND_PROFILER_OUTPUT", "mindstudio_profiler_output")
# The first of these that holds an export is read. The later ones may hold the same kernels again.
_PLACES = (
    (_EXPORTS[0],),
    (".", _EXPORTS[1], "device_*/summary", "device_*/timeline"),
    ("PROF_*", f"PROF_*/{_EXPORTS[1]}", "PROF_*/device_*/summary", "PROF_*/device_*/timeline"),
)


@dataclass
class Layout:
    root: Path
    tables: list[Path] = field(default_factory=list)
    traces: list[Path] = field(default_factory=list)
    databases: list[Path] = field(default_factory=list)
    statistics: list[Path] = field(default_factory=list)
    steps: list[Path] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.tables or self.traces or self.databases)

    def gather(self, kind: str, folders: list[Path]) -> None:
        """Adds the latest export of each series, with all its slices. A table's first slice has no slice number."""
        series = defaultdict(list)
        for path in (path for folder in folders for path in folder.iterdir()):
            if (match := _PATTERNS[kind].fullmatch(path.name)) and path.is_file():
                index = int(match["slice"] or match["late"] or 0)
                series[path.parent, match["series"]].append((match["time"] or "", index, path))
        # Some of these repeat the others: torch_npu's renamed copy, or the merged export of every device.
        best = [key for key in series if key[1] in ("kernel_details", "trace_view")]
        best = best or [key for key in series if key[0].name == _EXPORTS[1]] or list(series)
        for files in (series[key] for key in sorted(best)):
            files.sort()
            first = max((place for place, (_, index, _) in enumerate(files) if index == 0), default=0)
            slices = {index: path for _, index, path in files[first:]}
            if first:
                self.warnings.append(f"The folder holds several exports. The latest is read: {files[first][2].name}.")
            if max(slices) >= len(slices):
                self.warnings.append(f"A slice is missing beside {files[-1][2].name}, so the figures are partial.")
            getattr(self, kind).extend(path for _, path in sorted(slices.items()))


def _in_folder(root: Path) -> Layout:
    for patterns in _PLACES:
        layout = Layout(root)
        globbed = (path for pattern in patterns for path in ([root] if pattern == "." else root.glob(pattern)))
        folders = sorted(path for path in globbed if path.is_dir())
        for kind in _PATTERNS:
            layout.gather(kind, folders)
        if layout:
            break
    return layout


def _is_source(path: Path) -> bool:
    return any(_PATTERNS[kind].fullmatch(path.name) for kind in ("tables", "traces", "databases"))


def _is_capture(folder: Path) -> bool:
    marks = r"|".join((*_EXPORTS, "FRAMEWORK", r"device_\d+", *["host"] * folder.name.startswith("PROF_")))
    return any(re.fullmatch(marks, child.name) if child.is_dir() else _is_source(child) for child in folder.iterdir())


def captures_in(folder: Path, depth: int = MAX_DEPTH) -> list[Path]:
    """The folders of Ascend captures, whether parsed or not, and the files of torch's own traces."""
    if _is_capture(folder):
        return [folder]
    found = []
    for child in sorted(folder.iterdir()):
        if child.is_dir() and depth and not child.name.startswith("."):
            found += captures_in(child, depth - 1)
        elif _TORCH_TRACE.fullmatch(child.name):
            found.append(child)
    return found


def is_parsed(capture: Path) -> bool:
    return capture.is_file() or bool(_in_folder(capture))


def _unparsed(folder: Path) -> InputError:
    if any((folder / name).is_dir() for name in _EXPORTS):
        state = "has an export folder with no kernel table, trace or database in it: its export was interrupted"
    else:
        state = "holds only raw data, which has not been parsed"
    if (folder / "FRAMEWORK").is_dir() or (folder / _EXPORTS[0]).is_dir():
        command = f"torch_npu.profiler.profiler.analyse({str(folder)!r}) in Python"
    else:
        command = "`msprof --export=on --output=FOLDER` on it"
    return InputError(f"{folder} {state}. On a host with CANN, run {command}, then report again.")


def _root_of(folder: Path) -> Path:
    return folder.absolute().parent if folder.absolute().name in _EXPORTS else folder


def _one_file(path: Path) -> Layout:
    layout = Layout(_root_of(path.parent))
    with open_text(path.open("rb"), "replace") as file:
        head = file.read(64)
    if head.startswith("PK"):
        raise InputError(f"{path} is a workbook or an archive. Give the profiler's own CSV, or unpack the capture.")
    if head.startswith("SQLite") or path.suffix == ".db":
        layout.databases.append(path)
    elif path.name.endswith((".json", ".gz")) or head.lstrip().startswith(("[", "{")):
        layout.traces.append(path)
    else:
        layout.tables.append(path)
    if _is_source(path):
        for kind in ("statistics", "steps"):  # a renamed file need not belong to the summaries beside it
            layout.gather(kind, [path.parent])
    return layout


def find(path: Path) -> Layout:
    """`path` is a capture, a folder that holds exactly one, or one file of a capture."""
    if path.is_file():
        companion = _COMPANION.fullmatch(path.name) and _is_capture(path.parent)
        return find(path.parent) if companion else _one_file(path)
    if not path.is_dir():
        raise InputError(f"{path} is neither a file nor a folder.")
    found = captures_in(path)
    if not found:
        raise InputError(
            f"{path} holds no capture: no kernel_details.csv, op_summary_*.csv, trace_view.json, msprof_*.json, "
            f"profiler database or *.pt.trace.json within {MAX_DEPTH} levels. Name the file if it has another name."
        )
    # msprof also makes a folder for each process that never used the device.
    found = [one for one in found if not (one / "host").is_dir() or any(one.glob("device_*"))] or found
    if len(found) > 1:
        listed = "".join(f"\n  {one}" for one in found[:20])
        raise InputError(f"{path} holds {len(found)} captures, each of its own process or run. Name one:{listed}")
    if found[0].is_file():
        return _one_file(found[0])
    if not (layout := _in_folder(found[0])):
        raise _unparsed(found[0])
    layout.root = _root_of(layout.root)
    return layout
