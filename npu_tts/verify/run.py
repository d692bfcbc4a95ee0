"""Runs the whole verification, from loading the model to the last case."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from npu_tts.bench import result
from npu_tts.bench.traces import Json
from npu_tts.errors import InputError
from npu_tts.models.checkpoint import locate
from npu_tts.models.families import frontend_of
from npu_tts.options import Options
from npu_tts.platform.outputs import require_empty
from npu_tts.verify import report
from npu_tts.verify.checks import CheckCase, Checks
from npu_tts.verify.measures import Outcome, tolerance_of
from npu_tts.verify.paths import Recorded, plain_beside
from npu_tts.verify.privacy import OPENAI_WHISPER, Scrubber
from npu_tts.verify.speeches import Speeches
from npu_tts.verify.words import Listener
from npu_tts.verify.work import Work

logger = logging.getLogger(__name__)

REPORT_FILE = "report.json"
_WHOLE_FRAMES = 160  # longer than any vocoder's context. With a limit, a model also makes no second attempt


@dataclass(frozen=True)
class VerifySettings:
    frames: int = 16
    speeches: int = 8
    max_frames: int | None = None
    seed: int = 0
    tolerance: float | None = None
    whisper: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # fields of a `Request`
    options: dict[str, Any] = field(default_factory=dict)  # keywords of `load`


def _check_output(output: Path) -> None:
    """The folder must be empty, because WAV files of an earlier run could be mistaken for new ones."""
    require_empty(output)
    nearest = next(path for path in (output, *output.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"{output} cannot be made: {nearest} is not a folder that this user may write to.")


def _outcome(case: CheckCase) -> Outcome:
    try:
        return case.run()
    except Exception as error:  # any error is a result of this case, and the other cases should still run
        logger.exception("%s, %s, failed:", case.check, case.name)
        return Outcome(error=f"{type(error).__name__}: {error}")


def _stored_settings(plan: VerifySettings, work: Work, tolerance: float) -> Json:
    return {
        "frames": plan.frames,
        "max_frames": plan.max_frames,
        "seed": plan.seed,
        "tolerance": tolerance,
        "tolerance_given": plan.tolerance is not None,
        "settings_given": sorted(plan.settings),
        "clip": work.clip,
        "whisper": "other" if plan.whisper and not OPENAI_WHISPER.fullmatch(plan.whisper) else plan.whisper,
    }


def verify(model: str, output: Path, plan: VerifySettings, show: Callable[[Json, int, int], None]) -> Json:
    """Write the results to `output` and return the report. `show` gets each case's entry, its number and the total.

    The report is written before each case. So if a case kills the process, the report names it.
    """
    _check_output(output)
    folder = locate(model)
    work = Work(frontend_of(folder, Options.of(**plan.options).for_model), plan.settings, plan.seed)
    listener = Listener(plan.whisper) if plan.whisper else None
    fast = Recorded(folder, **plan.options)
    room = fast.engine.buckets.capacity - work.longest_prompt()
    if room < max(2, plan.frames):
        raise InputError(f"A slot cannot hold the longest prompt and {plan.frames} frames. Raise --max-length.")
    plain = plain_beside(folder, **plan.options)
    tolerance = plan.tolerance or tolerance_of(fast.engine.target)
    checks = Checks(fast, plain, work, tolerance, plan.frames, min(room, plan.max_frames or _WHOLE_FRAMES))
    requests = [work.request(index, plan.max_frames) for index in range(plan.speeches)]
    speeches = Speeches({"fast": fast.synthesizer, "plain": plain.synthesizer}, requests, output, listener)

    output.mkdir(parents=True, exist_ok=True)
    named = folder, output, plan.settings.get("ref_audio"), plan.whisper, plan.options.get("lora")
    scrub = Scrubber(filter(None, named))
    made = report.begin(fast.engine, folder, _stored_settings(plan, work, tolerance))
    if made["config"]["options"].get("lora"):  # a bare name does not look like a path
        made["config"]["options"] = made["config"]["options"] | {"lora": "<path>"}
    cases = [*checks.cases(), *speeches.cases()]
    for number, case in enumerate(cases, 1):
        running = {"running": {"check": case.check, "case": case.name}}
        result.write(scrub(made | speeches.facts() | running), output / REPORT_FILE)
        made["checks"].append(report.entry(case, _outcome(case)))
        show(made["checks"][-1], number, len(cases))
    passed = all(entry["status"] != "failed" for entry in made["checks"])
    made = scrub(made | speeches.facts() | {"running": None, "complete": True, "passed": passed})
    result.write(made, output / REPORT_FILE)
    return made
