"""The stored form of a verification. docs/verify.md lists its keys."""

import hashlib
import math
from datetime import datetime, timezone
from pathlib import Path

from npu_tts.bench import facts
from npu_tts.bench.traces import Json
from npu_tts.engine import Engine
from npu_tts.verify.checks import Case
from npu_tts.verify.measures import Outcome

FORMAT_VERSION = 1
_MAX_ERROR_CHARACTERS = 2000


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def begin(engine: Engine, folder: Path, plan: Json) -> Json:
    """A folder's name is the user's, so the checkpoint is known by digests. A hub shows the one of the weights."""
    about = facts.of_engine(engine)
    files = (path for pattern in ("*.safetensors", "*.bin") for path in folder.rglob(pattern))
    weights = max(files, key=lambda path: (path.parent == folder, path.stat().st_size))
    config = next((path for path in (weights.with_name("config.json"), folder / "config.json") if path.exists()), None)
    return {
        "version": FORMAT_VERSION,
        "complete": False,
        "passed": False,
        "date": datetime.now(timezone.utc).date().isoformat(),
        **about,
        "checkpoint": {"config_sha256": config and _sha256(config), "weights_sha256": _sha256(weights)},
        "plan": plan,
        "checks": [],
    }


def entry(case: Case, outcome: Outcome) -> Json:
    measures = {
        name: {"value": m.value if math.isfinite(m.value) else None, "limit": m.limit, "holds": m.holds, "at": m.where}
        for name, m in outcome.measures.items()
    }
    error = outcome.error
    if error and len(error) > _MAX_ERROR_CHARACTERS:  # cut between words, or half of a name might go unseen
        error = error[:_MAX_ERROR_CHARACTERS].rpartition(" ")[0] + " ..."
    said = {"error": error, "note": outcome.note}
    return {"check": case.check, "case": case.name, "status": outcome.status, "measures": measures, **said}
