"""Builds the JSON report. docs/verify.md lists its keys."""

import hashlib
import math
from datetime import datetime, timezone
from pathlib import Path

from npu_tts.bench.traces import Json
from npu_tts.engine import Engine
from npu_tts.tracing import facts
from npu_tts.verify.checks import CheckCase
from npu_tts.verify.measures import Outcome

FORMAT_VERSION = 1
_MAX_ERROR_CHARACTERS = 2000
_WEIGHTS = (".safetensors", ".bin", ".onnx")


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _digests(checkpoint: Path) -> Json:
    """The name of a checkpoint is private, so the report gives digests. A model hub shows the digest of the weights."""
    files = (
        [checkpoint] if checkpoint.is_file() else [path for path in checkpoint.rglob("*") if path.suffix in _WEIGHTS]
    )
    weights = max(files, key=lambda path: (path.parent == checkpoint, path.stat().st_size), default=None)
    beside = (weights.with_name(f"{weights.name}.json"), weights.with_name("config.json")) if weights else ()
    config = next((path for path in (*beside, checkpoint / "config.json") if path.exists()), None)
    return {"config_sha256": config and _sha256(config), "weights_sha256": weights and _sha256(weights)}


def begin(engine: Engine, checkpoint: Path, plan: Json) -> Json:
    return {
        "version": FORMAT_VERSION,
        "complete": False,
        "passed": False,
        "date": datetime.now(timezone.utc).date().isoformat(),
        **facts.of_engine(engine),
        "checkpoint": _digests(checkpoint),
        "plan": plan,
        "checks": [],
    }


def entry(case: CheckCase, outcome: Outcome) -> Json:
    measures = {
        name: {"value": m.value if math.isfinite(m.value) else None, "limit": m.limit, "holds": m.holds, "at": m.where}
        for name, m in outcome.measures.items()
    }
    error = outcome.error
    if error and len(error) > _MAX_ERROR_CHARACTERS:  # cut between words, or half of a name might go unseen
        error = error[:_MAX_ERROR_CHARACTERS].rpartition(" ")[0] + " ..."
    said = {"error": error, "note": outcome.note}
    return {"check": case.check, "case": case.name, "status": outcome.status, "measures": measures, **said}
