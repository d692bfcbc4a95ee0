"""Sends a benchmark's requests to an engine in this process."""

import heapq
import logging
import time
from collections.abc import Mapping
from typing import Any

from npu_tts.bench.traces import Json, Load, RequestTrace
from npu_tts.bench.work import Workload
from npu_tts.dryrun import counting
from npu_tts.engine import Job, Synthesizer
from npu_tts.engine.synthesizer import accepts, prepare
from npu_tts.errors import InputError
from npu_tts.models import Prompt, Request
from npu_tts.platform.host import in_dry_run
from npu_tts.tracing import facts

logger = logging.getLogger(__name__)

STEADY_FRAMES = (60, 160)  # a figure "per frame" is the difference between runs of these lengths
_COUNTS = ("host_launches", "replays", "device_kernels", "syncs", "cpu_fallbacks")


class Embedded:
    """One thread steps the engine for all the streams. More threads would wait for its lock, and add to the times."""

    def __init__(self, synthesizer: Synthesizer, work: Workload) -> None:
        self._frontend, self._engine, self.work = synthesizer.frontend, synthesizer.engine, work

    def facts(self) -> Json:
        return facts.of_engine(self._engine)

    def accepts(self, text: str) -> bool:
        return accepts(self._frontend, Request.of(text, **self.work.settings))

    def serve(self, load: Load) -> None:
        running: dict[Job, RequestTrace] = {}
        idle = sorted(load.due(None) for _ in range(load.streams))  # a heap of the times when clients will send
        try:
            while not load.done:
                if not running:
                    time.sleep(max(0, idle[0] - load.clock()) if idle[0] else 0)
                # Clients that send at the same moment wait for each other's prompts too.
                now = load.clock()
                for trace in [load.send(heapq.heappop(idle)) for _ in range(sum(due <= now for due in idle))]:
                    running[self._engine.submit(self._prompt(trace.index), first_chunk=1)] = trace
                self._step()
                for job in running:
                    while job.chunks:
                        load.receive(running[job], job.chunks.popleft().size / self._engine.sample_rate)
                for job in [job for job in running if job.finish]:
                    load.end(trace := running.pop(job), job.error)
                    heapq.heappush(idle, load.due(trace))
        finally:
            for job in running:
                self._engine.cancel(job)

    def _step(self) -> None:
        self._engine.step()

    def launches(self) -> Json | None:
        """The counts per frame. Only the dry run has them."""
        if not in_dry_run() or self._engine.target.device.type != "npu":
            return None
        if not self._engine.has_token_loop:  # most of its launches come as a sentence starts, so those must count
            job, counts = self._counted(self._prompt(0))
            return {key: counts[key] / job.frames for key in _COUNTS} if job.frames else None
        runs = []
        for frames in STEADY_FRAMES:
            job, counts = self._counted(self._prompt(0, max_frames=frames))
            if job.frames < frames:
                logger.info("No launch counts: they need %d frames, and the speech has %d.", frames, job.frames)
                return None
            runs.append(counts)
        return {key: (runs[1][key] - runs[0][key]) / (STEADY_FRAMES[1] - STEADY_FRAMES[0]) for key in _COUNTS}

    def _counted(self, prompt: Prompt) -> tuple[Job, Mapping[str, int]]:
        with counting() as counts:
            job = self._engine.submit(prompt)
            while not job.finish:
                self._engine.step()
        return job, counts

    def _prompt(self, index: int, **changes: Any) -> Prompt:
        text, settings = self.work.request(index)
        try:
            prompt = prepare(self._frontend, Request.of(text, **settings | changes))
            prompt.check_fits(self._engine.buckets.capacity)
        except InputError as error:
            raise InputError(f"Text {index % len(self.work.texts) + 1}: {error}") from None
        return prompt
