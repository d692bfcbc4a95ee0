"""The result of a benchmark, as it is stored. docs/benchmarks.md lists its keys."""

import json
import os
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path

from npu_tts.bench.sweep import SweepSettings
from npu_tts.bench.traces import Json
from npu_tts.bench.work import Workload
from npu_tts.errors import InputError
from npu_tts.platform.outputs import write_text
from npu_tts.tracing import facts

FORMAT_VERSION = 1


def begin(work: Workload, settings: SweepSettings, label: str | None = None) -> Json:
    """The caller fills in `runs` as they are measured."""
    return {
        "version": FORMAT_VERSION,
        "complete": False,
        "label": label,
        "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "client": {"host": facts.of_host(), "versions": facts.versions()},
        "work": asdict(work),
        "plan": asdict(settings),
        "runs": {},
    }


def dumps(result: Json) -> str:
    return json.dumps(result, indent=1, default=os.fspath) + "\n"


def check_writable(path: Path) -> None:
    """Checks the path now, so that the write cannot fail after minutes of measuring."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Name one, or use --json for stdout.")
    folder = path.resolve().parent
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{path} cannot be written. Name a file in a folder that exists and that you may write to.")


def write(result: Json, path: Path) -> None:
    write_text(path, dumps(result))
