"""`npu-tts profile record MODEL`. It is a module of its own, because only it needs torch."""

import gc
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from npu_tts.engine import Synthesizer, load
from npu_tts.engine.audio import pcm16
from npu_tts.engine.synthesizer import prepare
from npu_tts.errors import SynthesisError
from npu_tts.models import Request
from npu_tts.profiler.facts import Run
from npu_tts.profiler.readers.layout import captures_in
from npu_tts.profiler.recorders import time_request, time_without_profiler
from npu_tts.profiler.recorders.process import recording
from npu_tts.tracing import notes, stage

logger = logging.getLogger(__name__)


def _speak(synthesizer: Synthesizer, request: Request) -> Iterator[float]:
    """Streams the request in every slot, as a server would."""
    engine = synthesizer.engine
    jobs = [
        engine.submit(prepare(synthesizer.frontend, request), first_chunk=1) for _ in range(engine.buckets.batch_size)
    ]
    while engine.jobs:
        engine.step()
        for job in jobs:
            if job.error:
                raise SynthesisError(job.error)
            while job.chunks:
                with stage("audio writing"):
                    samples = len(pcm16(job.chunks.popleft())) // 2
                yield samples / engine.sample_rate


def _frame_graphs(synthesizer: Synthesizer) -> int:
    return sum(grant.graphs for grant in synthesizer.engine.pool.grants if grant.name == "frame")


def record_model(
    model: str, text: str, settings: dict[str, Any], options: dict[str, Any], output: Path, warmup: int
) -> Path:
    """`settings` are keywords of the request, and `options` are keywords of `load`."""
    request, split = Request.of(text, **settings), options.pop("stage_graphs", False)
    synthesizer = load(model, trial=request, **options)
    run = Run(cold_start={**synthesizer.engine.cold_start})
    if split and _frame_graphs(synthesizer):
        logger.info("Timing the whole-frame graph, then loading the model again with one graph per stage")
        run.whole_graph = time_without_profiler(partial(_speak, synthesizer, request), warmup)
        run.whole_graph_count = _frame_graphs(synthesizer)
        del synthesizer
        gc.collect()  # a graph's function refers to its owner, and the card may not hold both models
        synthesizer = load(model, stage_graphs=True, **options)
    speak = partial(_speak, synthesizer, request)
    run.unprofiled = time_without_profiler(speak, warmup)
    with recording(output, synthesizer.engine.target.device):
        run.recorded = time_request(speak)
    (capture,) = captures_in(output)
    notes.append(capture if capture.is_dir() else output, "run", msgspec.to_builtins(run))
    return capture
