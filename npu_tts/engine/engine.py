"""Continuous batching: requests wait for a slot, share each step, and leave when they end."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from npu_tts.engine.device import on_device
from npu_tts.engine.job import Job
from npu_tts.engine.parts import Script
from npu_tts.engine.sizes import check_sizes, plan_graphs
from npu_tts.engine.steps import BetweenSteps, survive
from npu_tts.engine.summary import describe, setup
from npu_tts.errors import InputError
from npu_tts.models import Chunk, Prompt, family_of
from npu_tts.ops import Target
from npu_tts.tracing import ranges

logger = logging.getLogger(__name__)


class Engine:
    """Everything is allocated and captured here, at start-up. One thread at a time may use an engine."""

    def __init__(
        self,
        folder: Path,
        target: Target,
        *,
        slots: int,
        max_length: int,
        chunk_frames: int = 8,
        graphs: bool = True,
        stage_graphs: bool = False,
        **options: Any,
    ) -> None:
        """`options` are the model's own start-up settings."""
        started = time.perf_counter()
        check_sizes(slots, max_length, chunk_frames)
        self.family, self.target = family_of(folder), target
        if unknown := options.keys() - set(self.family.decoder_options):
            raise InputError(f"{self.family.title} has no start-up option {', '.join(sorted(unknown))}.")
        self.pool, self.buckets = plan_graphs(target, slots, max_length, chunk_frames, graphs, stage_graphs)
        self._waiting: deque[Job] = deque()
        self._running: dict[int, Job] = {}
        self._between = BetweenSteps()
        with on_device(self.target.device):
            self._decoder = self.family.decoder(folder, target, self.pool, self.buckets, **options)
        self.sample_rate, self.frame_samples = self._decoder.sample_rate, self._decoder.frame_samples
        self.has_token_loop, self.prompt_stage = self._decoder.has_token_loop, self._decoder.prompt_stage
        self._options, self._introduced = options, False
        # Seconds by phase. A phase that is left out did not run.
        self.cold_start = self.pool.phases(time.perf_counter() - started)
        logger.info("%s", self.describe())

    def describe(self) -> str:
        """Which operator forms and graphs are in use, and why any is not."""
        return describe(self.family.title, self.target, self.pool, self.buckets)

    def facts(self) -> dict[str, Any]:
        """What a recording says about this engine, as JSON values."""
        return {
            "model": self.family.title,
            "options": self._options,
            "sample_rate": self.sample_rate,
            "weight_bytes": self._decoder.weight_bytes,
            "cold_start": self.cold_start,
            **setup(self.target, self.pool, self.buckets),
        }

    @property
    def jobs(self) -> int:
        """How many requests hold a slot or wait for one."""
        return len(self._running) + len(self._waiting)

    def submit(self, prompt: Prompt | Script, first_chunk: int | None = None) -> Job:
        """Queue a request. A stream asks for a small `first_chunk`; its chunks then double up to the steady size."""
        script = prompt if isinstance(prompt, Script) else Script(prompt.split())
        for each in script.prompts:
            each.check_fits(self.buckets.capacity)
        self._introduced = False  # a new recording may have begun since the last step
        self._waiting.append(job := Job(script, first_chunk, self.buckets.capacity))
        return job

    def cancel(self, job: Job) -> None:
        """Free the job's slot or place in the queue, between steps. A finished job is left as it is."""
        self._between.run(partial(self._cancel, job))

    def _cancel(self, job: Job) -> None:
        if job.finish is None:
            with on_device(self.target.device):
                self._end(job, "cancelled")

    def step(self) -> None:
        """Admit whoever fits, then give every running job its next chunk, with one wait for the device."""
        with self._between.step(), on_device(self.target.device):
            self._admit()
            if not self._running:
                return
            try:
                frames = self._step_size()
                chunks = self._decoder.step(frames)
            except BaseException as error:  # half a step has moved the slots on, so none of them can continue
                for job in list(self._running.values()):
                    self._end(job, "error", f"The step that this request was part of failed: {error!r}")
                raise
            self._note_step(frames, chunks)
            for slot, chunk in chunks.items():
                self._deliver(self._running[slot], chunk)

    def _admit(self) -> None:
        """A prompt that cannot be read fails alone, or with those that were in one batch of the prompt stage."""
        joined = []
        while self._waiting and len(self._running) < self.buckets.slots:
            slot, job = self._idle_slot(), self._waiting[0]
            with self._reading([job]):
                self._decoder.join(slot, job.prompt)
                self._running[slot] = self._waiting.popleft()
                joined.append(job)
        with self._reading(joined):
            self._decoder.read_prompts()

    @contextmanager
    def _reading(self, jobs: list[Job]) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            for job in jobs:
                self._end(job, "error", f"The prompt could not be read: {error!r}")
            survive(error, self.target.device)

    def _step_size(self) -> int:
        """All slots move together, at the pace of the stream with the least audio in hand.

        A token loop takes a replay for each frame, so its chunk is rounded down. Without one, a chunk costs about the
        same at any size, and rounding up saves whole steps.
        """
        buckets, decoder, steady = self.buckets, self._decoder, self.buckets.chunks[-1]
        jobs = [(slot, decoder.lead(slot), job) for slot, job in self._running.items()]
        wanted = min(lead + job.frames + (job.first_chunk or steady) for _, lead, job in jobs)
        left = max(decoder.frames_left(slot, lead + job.limit - job.frames) for slot, lead, job in jobs)
        rounded = buckets.chunk_within(wanted) if decoder.has_token_loop else buckets.chunk_covering(wanted)
        return min(rounded, buckets.chunk_covering(left))

    def decode(self, latents: np.ndarray) -> np.ndarray:
        """The vocoder alone. It borrows a slot, so running jobs are stepped until one is idle."""
        while len(self._running) == self.buckets.slots:
            self.step()
        with self._between.step(), on_device(self.target.device):
            return self._decoder.decode(self._idle_slot(), latents)

    def _idle_slot(self) -> int:
        return next(slot for slot in range(self.buckets.slots) if slot not in self._running)

    def _note_step(self, frames: int, chunks: dict[int, Chunk]) -> None:
        """A profiler knows nothing of frames or audio unless it is told."""
        introduced, self._introduced = self._introduced, ranges.recording()
        if not self._introduced:
            return
        if not introduced:
            ranges.note("engine", **self.facts())
        jobs = self._running
        samples = sum(
            min(chunk.audio.size - chunk.padding, (jobs[slot].limit - jobs[slot].frames) * self.frame_samples)
            for slot, chunk in chunks.items()
        )
        ranges.note("step", frames=frames, rows=len(chunks), audio_seconds=samples / self.sample_rate)

    def _deliver(self, job: Job, chunk: Chunk) -> None:
        if not chunk.finite:
            advice = " float16 overflows easily: try another dtype." if self.target.dtype == torch.float16 else ""
            self._end(job, "error", f"The model produced NaN or infinity after {job.frames} frames.{advice}")
            return
        ended = job.add(chunk)
        if not ended and job.frames < job.limit:
            return
        # Audio that a stream has handed out cannot be taken back.
        if job.first_chunk is None and (again := job.prompt.retry(job.pass_frames)):
            logger.warning("A speech of %d frames is too long for its text, so it is made again.", job.pass_frames)
            job.again(again)
            self._requeue(job)
        elif ended and not job.audible:
            self._end(job, "error", "The model produced no sound. Check that the text has words, or try another seed.")
        elif ended and job.part + 1 == job.parts:
            self._end(job, "stop")
        elif job.capped and (ended or not job.ran_away):
            self._end(job, "max_frames")
        elif ended:
            self._next_part(job)
        else:
            self._end(job, "error", self._overrun(job, job.pass_frames * self.frame_samples / self.sample_rate))

    def _next_part(self, job: Job) -> None:
        job.next_part()
        if job.limit > job.frames:
            self._requeue(job)
        else:
            self._end(job, "error", "The first part took the room of this one in its slot. Raise the maximum length.")

    def _requeue(self, job: Job) -> None:
        """At the head of the queue, so its next pass begins with the next step and a stream has no gap."""
        self._release(job)
        self._waiting.appendleft(job)

    def _overrun(self, job: Job, seconds: float) -> str:
        so_far = f"The speech had not ended after {job.pass_frames} frames ({seconds:.0f} s)"
        if job.prompt.overhead + job.pass_frames == self.buckets.capacity:
            return f"{so_far}, which filled its slot. Try another seed, or raise the maximum length."
        return f"{so_far}, far too long for its text. Try another seed."

    def _end(self, job: Job, finish: str, error: str | None = None) -> None:
        job.finish, job.error = finish, error
        if error and job.parts > 1:
            job.error = f"Part {job.part + 1} of {job.parts}: {error}"
        self._release(job)

    def _release(self, job: Job) -> None:
        slot = next((slot for slot, running in self._running.items() if running is job), None)
        if slot is None:
            self._waiting.remove(job)
        else:
            del self._running[slot]
            self._decoder.leave(slot)
