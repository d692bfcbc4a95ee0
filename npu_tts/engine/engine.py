"""The engine, for every model: requests wait for a slot and its pages, share steps, and leave when they end."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from npu_tts.engine.device import on_device
from npu_tts.engine.job import Job
from npu_tts.engine.parts import PromptSequence
from npu_tts.engine.scheduler import Candidate, Scheduler, Step
from npu_tts.engine.summary import describe, setup
from npu_tts.errors import InputError, SynthesisError
from npu_tts.graph import Buckets, GraphPool
from npu_tts.models import Chunk, Family, Prompt
from npu_tts.ops import Target
from npu_tts.options import Options
from npu_tts.platform import host
from npu_tts.tracing import ranges

logger = logging.getLogger(__name__)

_LENGTH_STEP = 256  # a slot's capacity is a multiple of this
_STAGES = 3  # with `stage_graphs`, a model needs about this many times as many graphs
_NO_WAIT_SECONDS = 1e-3  # after a shorter wait, the device had finished at some unknown time before


class _InFlight(NamedTuple):
    step: Step
    began: float
    launched: float


class Engine:
    """Everything is allocated and captured here, at start-up. Threads may share an engine, and so its steps."""

    def __init__(self, family: Family, folder: Path, target: Target, options: Options) -> None:
        started = time.perf_counter()
        self.family, self.target, self._model_options = family, target, options.for_model
        if unknown := self._model_options.keys() - set(family.decoder_options):
            raise InputError(f"{family.title} has no start-up option {', '.join(sorted(unknown))}.")
        self.pool = GraphPool(target.device, None if options.graphs else 0, options.stage_graphs, target.policy)
        capacity = -(-options.max_length // _LENGTH_STEP) * _LENGTH_STEP
        graphs = -(-self.pool.limit // (_STAGES if options.stage_graphs else 1))
        self.buckets = Buckets.plan(options.batch_size, capacity, options.chunk_frames, graphs, options.cache_positions)
        self._waiting: deque[Job] = deque()
        self._running: dict[int, Job] = {}
        self._cancelled: deque[Job] = deque()  # these leave when the step under way is over
        self._lock, self._in_step, self._facts_recorded = threading.RLock(), False, False
        with on_device(target.device):
            self._decoder = decoder = family.decoder(folder, target, self.pool, self.buckets, **self._model_options)
        self.title, self.sample_rate = decoder.title or family.title, decoder.sample_rate
        self.frame_samples, self.has_token_loop = decoder.frame_samples, decoder.has_token_loop
        self.prompt_stage = decoder.prompt_stage
        self._frame_seconds = self.frame_samples / self.sample_rate if self.sample_rate else math.inf
        self.use_clock(host.clock)
        self._in_flight: _InFlight | None = None
        self.cold_start = self.pool.phases(time.perf_counter() - started)  # seconds, for each phase that ran
        logger.info("%s", self.describe())

    def use_clock(self, clock: Callable[[], float]) -> None:
        """Schedule by this clock, in seconds. The times of earlier steps are forgotten."""
        self.clock = clock
        self._scheduler = Scheduler(self.buckets, self._frame_seconds, self.has_token_loop, self._decoder.even_steps)

    def describe(self) -> str:
        """Which operator implementations and graphs are in use, and the reason for each that is not."""
        return describe(self.title, self.target, self.pool, self.buckets, bool(self._decoder.pages))

    def facts(self) -> dict[str, Any]:
        """What a recording says about this engine, as JSON values."""
        return {
            "model": self.title,
            "options": self._model_options,
            "sample_rate": self.sample_rate,
            "weight_bytes": self._decoder.weight_bytes,
            "cold_start": self.cold_start,
            **setup(self.target, self.pool, self.buckets),
        }

    @property
    def jobs(self) -> int:
        """How many requests hold a slot or wait for one."""
        return len(self._running) + len(self._waiting)

    def load(self) -> dict[str, int]:
        """How full the engine is now. This reads nothing from the device."""
        with self._lock:
            pages = self._decoder.pages
            return {
                "requests_running": len(self._running),
                "requests_waiting": len(self._waiting),
                "streams": sum(job.first_chunk is not None for job in self._running.values()),
                "stream_limit": self._scheduler.most_streams(),
                "slots": self.buckets.batch_size,
                "kv_pages": pages.size if pages else 0,
                "kv_pages_used": pages.size - pages.available if pages else 0,
            }

    def submit(self, prompt: Prompt | PromptSequence, first_chunk: int | None = None) -> Job:
        """Queue a request. A stream asks for a small `first_chunk`; its chunks then double up to the steady size."""
        sequence = prompt if isinstance(prompt, PromptSequence) else PromptSequence(prompt.split())
        for each in sequence.prompts:
            each.check_fits(self.buckets.capacity)
        with self._lock:
            self._facts_recorded = False  # a new recording may have begun since the last step
            self._waiting.append(job := Job(sequence, first_chunk, self.buckets.capacity))
        return job

    def cancel(self, *jobs: Job) -> None:
        """Free each job's slot or place in the queue. A finished job is left as it is."""
        with self._stepping():
            self._cancelled += jobs

    def finished(self, jobs: Collection[Job]) -> list[Job]:
        """Those of `jobs` that have ended. If none has, the engine takes one step first."""
        with self._lock:
            if not any(job.finish for job in jobs):
                self.step()
            return [job for job in jobs if job.finish]

    def stream(self, job: Job) -> Generator[np.ndarray, None, None]:
        """Steps the engine for each next chunk of `job`. Closing the iterator cancels the job."""
        try:
            ended = False
            while not ended:
                with self._lock:
                    if not job.chunks and not job.finish:
                        self.step()
                    ended = bool(job.finish)
                while job.chunks:
                    yield job.chunks.popleft()
        finally:
            self.cancel(job)
        if job.error:
            raise SynthesisError(job.error)

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        """Holds the lock, and carries out the cancellations when the outermost such block ends.

        The garbage collector may close an abandoned stream at any allocation, on the thread that is in a step and holds
        the lock. The device may still be writing that stream's pages then.
        """
        with self._lock, on_device(self.target.device):
            nested, self._in_step = self._in_step, True
            try:
                yield
            finally:
                try:
                    while self._cancelled and not nested:
                        if (job := self._cancelled.popleft()).finish is None and self._in_flight:
                            self._collect()
                        if job.finish is None:
                            self._end(job, "cancelled")
                finally:
                    self._in_step = nested

    def step(self) -> None:
        """Admit the requests that fit, then give the scheduler's choice of them a chunk, with one wait for the device.

        A step that has been launched cannot take a new request. So the next one is launched before this returns only
        if requests are waiting anyway. The device then works while the caller handles the audio.
        """
        with self._stepping():
            if not self._in_flight:
                self._launch()
            if self._in_flight:
                self._collect()
            if self._waiting and self.target.device.type != "cpu" and len(self._waiting) > self._room():
                self._launch()

    def admit_together(self) -> None:
        """Read the whole prompt of each request that fits, so that they all take the next step.

        `step` alone lets a request begin while the prompts of others are still being read.
        """
        with self._stepping():
            self._admit()
            while self._decoder.joining:
                self._admit()

    def _launch(self) -> None:
        began = self.clock()
        self._admit()
        decoder, steady, joining, now = self._decoder, self.buckets.chunks[-1], set(self._decoder.joining), self.clock()
        candidates = [
            Candidate(
                slot,
                wanted=(lead := decoder.lead(slot)) + job.frames + (job.first_chunk or steady),
                left=decoder.frames_left(slot, lead + job.limit - job.frames),
                streamed=job.first_chunk is not None,
                ahead=None if job.heard_until is None else job.heard_until - now,
            )
            for slot, job in self._running.items()
            if slot not in joining
        ]
        if candidates:
            step = self._scheduler.plan(candidates)
            with self._failing_together():
                decoder.launch(*step, {each.slot: each.ahead for each in candidates})
            self._in_flight = _InFlight(step, began, self.clock())

    def _collect(self) -> None:
        assert self._in_flight
        (step, began, launched), self._in_flight = self._in_flight, None
        with self._failing_together():
            resumed = self.clock()
            self._decoder.wait()
            idle = resumed - launched if self.clock() - resumed < _NO_WAIT_SECONDS else 0
            chunks = self._decoder.collect()
        self._note_step(step.frames, chunks)
        now = self.clock()
        self._scheduler.times.record(len(step.slots), step.frames, now - began - idle)
        for slot, chunk in chunks.items():
            job = self._running[slot]
            if len(chunk.audio):
                seconds = len(chunk.audio) * self._frame_seconds / job.sequence.output.stretch
                job.heard_until = max(job.heard_until or now, now) + seconds
            self._deliver(job, chunk)

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # part of the step has changed the slots, so no job can continue
            for job in list(self._running.values()):
                self._end(job, "error", f"The step that this request was part of failed: {error!r}")
            raise

    def _room(self) -> int:
        """How many more requests may begin. Only a listener can hear that the device has too many."""
        jobs = *self._running.values(), *islice(self._waiting, self.buckets.batch_size)
        streams = any(job.first_chunk is not None for job in jobs)
        return max(0, (self._scheduler.most_streams() if streams else self.buckets.batch_size) - len(self._running))

    def _admit(self) -> None:
        room = self._room() if self._waiting else 0
        if self._may_begin(room) or self._decoder.joining:
            self._prefill(room)

    def _may_begin(self, room: int) -> bool:
        """Requests begin in their order. One that has begun goes on to its next pass whatever the load."""
        return bool(self._waiting and (room > 0 or self._waiting[0].frames))

    @ranges.stage("prefill")
    def _prefill(self, room: int) -> None:
        idle = [slot for slot in reversed(range(self.buckets.batch_size)) if slot not in self._running]
        while self._may_begin(room):
            job = self._waiting[0]
            with self._reading([job]):
                left, streamed = job.limit - job.frames, job.first_chunk is not None
                if not self._decoder.join(idle[-1], job.prompt, job.positions, left, streamed):
                    break
                self._running[idle.pop()] = self._waiting.popleft()
                room -= 1
        if joining := [self._running[slot] for slot in self._decoder.joining]:
            with self._reading(joining):
                self._decoder.read_prompts()

    @contextmanager
    def _reading(self, jobs: list[Job]) -> Iterator[None]:
        """A prompt that cannot be read fails alone, or with those that the device was reading with it."""
        try:
            yield
        except BaseException as error:
            for job in jobs:
                self._end(job, "error", f"The prompt could not be read: {error!r}")
            if not isinstance(error, Exception):  # an interrupt
                raise
            logger.exception("A prompt could not be read.")
            device = self.target.device
            torch.get_device_module(device).synchronize(device)  # this raises again if the device has failed

    def decode(self, latents: np.ndarray) -> np.ndarray:
        """Runs the vocoder alone."""
        with self._stepping():
            return self._decoder.decode(latents)

    def _note_step(self, frames: int, chunks: dict[int, Chunk]) -> None:
        """Tells a profiler how many frames and how much audio the step made."""
        recorded, self._facts_recorded = self._facts_recorded, self._decoder.has_vocoder and ranges.recording()
        if not self._facts_recorded:
            return
        if not recorded:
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
        elif ended and self._decoder.has_vocoder and not job.audible:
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
            self._end(job, "error", "The first part left no room for this one in the slot. Raise the maximum length.")

    def _requeue(self, job: Job) -> None:
        """The job goes to the head of the queue, so its next pass begins with the next step and a stream has no gap."""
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
