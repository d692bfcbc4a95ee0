"""The stored form of a benchmark. docs/benchmarks.md lists its keys."""

import json
import os
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path

from npu_tts.bench.sweep import SweepSettings
from npu_tts.bench.traces import Json
from npu_tts.bench.work import Work
from npu_tts.errors import InputError
from npu_tts.platform.outputs import write_text
from npu_tts.tracing import facts

FORMAT_VERSION = 1


def begin(work: Work, plan: SweepSettings, label: str | None = None) -> Json:
    """`runs` is filled as they are measured."""
    return {
        "version": FORMAT_VERSION,
        "complete": False,
        "label": label,
        "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "client": {"host": facts.of_host(), "versions": facts.versions()},
        "work": asdict(work),
        "plan": asdict(plan),
        "runs": {},
    }


def dumps(result: Json) -> str:
    return json.dumps(result, indent=1, default=os.fspath) + "\n"


def check_writable(path: Path) -> None:
    """Refuse now what would otherwise fail after minutes of measuring."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Name one, or use --json for stdout.")
    folder = path.resolve().parent
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{path} cannot be written. Name a file in a folder that exists and is yours to write to.")


def write(result: Json, path: Path) -> None:
    """The file is whole at every moment."""
    write_text(path, dumps(result))
