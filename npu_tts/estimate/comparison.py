"""Puts an estimate of the same loads beside a benchmark's measurements."""

import logging
from dataclasses import replace

from npu_tts.bench import text as bench
from npu_tts.bench.sweep import SweepSettings
from npu_tts.bench.traces import Json
from npu_tts.costmodel.ranges import as_text, figure
from npu_tts.errors import InputError, NpuTtsError
from npu_tts.estimate import run
from npu_tts.estimate.spec import EstimateSpec
from npu_tts.tracing import facts

logger = logging.getLogger(__name__)

_HEADINGS = ("Streams", "Median RTF", "Estimate", "Median first ms", "Estimate", "")


def _spec(measured: Json, loads: SweepSettings, options: Json, model: str | None) -> EstimateSpec:
    config, levels = measured["config"], [level for level in measured["levels"] if level["requests"]]
    if not config or config["device"] != "npu":
        raise InputError("The cost model is for Ascend, and this run was not seen to be on an NPU.")
    if loads.arrival_rate or loads.talk_ratio or not levels:
        raise InputError("The estimate's clients never pause, so it needs a load with no arrival rate or talk ratio.")
    as_run = {name: config[name] for name in ("dtype", "max_length", "chunk_frames", "int8", "fused")}
    options = options | config["options"] | as_run | {"batch_size": config["slots"]}
    sentences = tuple(request["audio_s"] for request in levels[0]["requests"])
    limits = replace(loads, concurrency=tuple(level["streams"] for level in levels))
    return EstimateSpec(model or measured["model"], measured["chip"], options, limits, sentences=sentences)


def add(found: Json, loads: SweepSettings, options: Json, model: str | None, asked: bool) -> None:
    """Unless it was `asked` for, it is added only to a run on a card. If it fails, the measurements still stand."""
    measured = next(iter(found["runs"].values()))
    if asked or measured["evidence"] == facts.ASCEND_CARD:
        try:
            spec = _spec(measured, loads, options, model)
            logger.info("Estimating the same loads with the cost model. --no-estimate leaves this out.")
            measured["estimate"] = run.estimate(spec)
        except NpuTtsError as error:
            logger.warning("There is no estimate beside the measurements. %s", error)


def render(found: Json) -> str:
    measured = next(iter(found["runs"].values()))
    if "estimate" not in measured:
        return ""
    estimates = {level["streams"]: level for level in measured["estimate"]["levels"]}
    rows = [
        (
            str(level["streams"]),
            *(figure(level["rtf"]["median"]), as_text(estimate["rtf"])),
            *(figure(1000 * level["first_packet_s"]["median"]), as_text(estimate["first_packet_ms"])),
            "",
        )
        for level in measured["levels"]
        if (estimate := estimates.get(level["streams"]))
    ]
    title = f"Beside the cost model's estimates for {measured['estimate']['chip']}, with their ranges:"
    return "\n".join(["\n", title, *bench.table([_HEADINGS, *rows])])
